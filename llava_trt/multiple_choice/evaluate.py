"""An evaluation from start to finish."""

import json
import logging
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from llava_trt.client.chat import NO_RAW_PROMPTS
from llava_trt.client.options import ServerOptions, is_url
from llava_trt.client.server import Server
from llava_trt.cluster.options import ClusterOptions
from llava_trt.engine.load import load
from llava_trt.engine.model import Model
from llava_trt.errors import Schema, UserError, validated
from llava_trt.multiple_choice.answering import Responder, answer_questions
from llava_trt.multiple_choice.local import LocalModel, describe_model, shrink_prefix_cache
from llava_trt.multiple_choice.remote import RemoteModel
from llava_trt.multiple_choice.run import SCORE_FILE, SUBMISSION_FILE, Run, open_run
from llava_trt.multiple_choice.scoring import Results, score
from llava_trt.multiple_choice.submission import write_submission
from llava_trt.options import LoadOptions, flag_for
from llava_trt.progress import progress
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.benchmarks.prompts import default_style, get_style
from llava_trt.requests.options import RunOptions
from llava_trt.requests.questions import Question, all_rows, has_images
from llava_trt.storage import expanded, write_text

logger = logging.getLogger(__name__)

FAILURES_IN_A_ROW = 32
_LIBRARIES = ("llava-trt", "transformers", "tokenizers", "torch", "onnxruntime", "pillow", "numpy")

ModelInput = Model | str | os.PathLike[str]


def evaluate(
    model: ModelInput, data: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, **options: Any
) -> dict[str, Any]:
    """Run a multiple-choice benchmark, and return the fields of `llava-trt eval --json`.

    `model` is a loaded model, anything that `load` takes, or a server's URL. `data` is a file or a benchmark's name.
    The run is kept in the folder `output`, and resumes from it. The keywords are the command's flags.
    """
    cluster, options = split_cluster(model, options)
    settings, model_options = split_options(model, options, RunOptions)
    if cluster.ray is not None and is_url(model):
        raise UserError("--ray cannot apply to a URL. Leave it out, and raise --concurrency to ask faster.")
    if settings.prompt_style is not None and get_style(settings.prompt_style).frame and is_url(model):
        raise UserError(NO_RAW_PROMPTS)
    limits = model.options if isinstance(model, Model) else LoadOptions(**({} if is_url(model) else model_options))
    questions = load_questions(data, settings.limit, settings.rotate, options=limits, file=settings)
    with ExitStack() as stack:
        folder = expanded(stack.enter_context(tempfile.TemporaryDirectory()) if output is None else output)
        run = stack.enter_context(open_run(folder, questions))
        # What can be refused before a model loads, is.
        run.check(settings.model_dump(include={"max_new_tokens", "prompt_style"}, exclude_none=True))
        responder, about = stack.enter_context(_responder(model, model_options, questions, cluster))
        style = settings.prompt_style or default_style(responder.default_style, os.fspath(data))
        run.start(
            {**responder.identity, "prompt_style": style, "max_new_tokens": settings.max_new_tokens},
            {
                **about,
                "data": os.fspath(data),
                "limit": settings.limit,
                "rotate": settings.rotate,
                "started": datetime.now(UTC).isoformat(timespec="seconds"),
                "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
            },
        )
        _answer(run, questions, responder, style, settings.max_new_tokens)
        results = Results(questions, run.responses)
        summary = {"model": about["model"], "backend": about["backend"], "prompt_style": style, **score(results)}
        write_submission(folder / SUBMISSION_FILE, results)
        write_text(folder / SCORE_FILE, json.dumps(summary, indent=1) + "\n")
    return summary


def split_cluster(model: object, options: Mapping[str, Any]) -> tuple[ClusterOptions, dict[str, Any]]:
    """The options that say where the model runs, and the rest."""
    given = {name: value for name, value in options.items() if name in ClusterOptions.model_fields}
    cluster = validated(ClusterOptions, given, "option")
    if cluster.ray is not None and not isinstance(model, str | os.PathLike):
        raise UserError("A loaded model cannot be sent to Ray's workers. Give its name or its folder.")
    return cluster, {name: value for name, value in options.items() if name not in given}


def split_options(model: ModelInput, options: Mapping[str, Any], own: type[Schema]) -> tuple[Schema, dict[str, Any]]:
    """The command's `own` options, and the rest, which are checked as the model's or the server's."""
    known = [*own.model_fields, *ClusterOptions.model_fields, *ServerOptions.model_fields, *LoadOptions.model_fields]
    schema = ServerOptions if is_url(model) else LoadOptions
    rest = {name: value for name, value in options.items() if name not in own.model_fields}
    for name in rest:
        flag = flag_for("no_tiling" if name == "tiling" and not rest[name] else name)
        if name not in known:
            raise UserError(f"Unknown option {name!r}. Choose from: {', '.join(known)}.")
        if name in ServerOptions.model_fields and not is_url(model):
            raise UserError(f"{flag} applies only when the model is a server's URL. Leave it out.")
        if isinstance(model, Model):
            raise UserError(f"The model is already loaded, so {name} cannot apply. Pass it to `load`.")
        if name not in schema.model_fields:
            raise UserError(f"{flag} cannot apply to a URL. Set it where the server is started.")
    validated(schema, rest, "option")
    return validated(own, {name: options[name] for name in options.keys() - rest}, "option"), rest


@contextmanager
def _responder(
    model: ModelInput, options: dict[str, Any], questions: list[Question], cluster: ClusterOptions
) -> Iterator[tuple[Responder, dict[str, Any]]]:
    """The responder, and what a run records about it beside its identity."""
    if isinstance(model, Model):
        yield LocalModel(model), describe_model(model, has_images(questions))
    elif cluster.ray is not None:
        from llava_trt.cluster.workers import open_workers
        from llava_trt.multiple_choice.distributed import ClusterModel

        with open_workers(cluster, model, options) as workers:
            spread = ClusterModel(workers, questions)
            yield spread, spread.about
    elif is_url(model):
        with Server(os.fspath(model), ServerOptions(**options)) as server:
            try:
                yield RemoteModel(server), {"model": server.url, "backend": "url"}
            finally:
                for concession in server.concessions:
                    logger.warning("%s", concession)
    else:
        with load(model, **options) as loaded, _responder(loaded, {}, questions, cluster) as opened:
            shrink_prefix_cache(loaded)
            yield opened


def _answer(run: Run, questions: list[Question], responder: Responder, style: str, max_new_tokens: int) -> None:
    done, total = set(run.responses), len(all_rows(questions))
    if done:
        logger.info("Resuming: %d of %d prompts are already answered.", len(done), total)
    failures = in_a_row = 0
    with (
        progress(f"Answering {total - len(done)} prompts", total - len(done)) as advance,
        closing(answer_questions(questions, responder, style, max_new_tokens, skip=done)) as answers,
    ):
        for row, response in answers:
            run.add(row, response)
            advance(1)
            in_a_row = in_a_row + 1 if response.error else 0
            failures += bool(response.error)
            if response.error and failures == 1:
                logger.warning("The request for index %s failed: %s", row.index, response.error)
            # On resuming, the rows that failed before come first, and must not stop the run each time.
            if in_a_row == FAILURES_IN_A_ROW + run.failed_before:
                raise UserError(
                    f"{in_a_row} requests failed one after another, the last with: {response.error} "
                    "Fix that, and run the same command to resume."
                )
    run.rewrite()
