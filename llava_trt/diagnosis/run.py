"""A diagnosis from start to finish."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from llava_trt.client.options import is_url
from llava_trt.client.server import Server
from llava_trt.diagnosis.arguments import Location, sort_arguments
from llava_trt.diagnosis.candidate import open_candidate
from llava_trt.diagnosis.cases import Case, Scorer
from llava_trt.diagnosis.local import examine
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.profile import Precision
from llava_trt.diagnosis.recording import record_traces, recording_plan
from llava_trt.diagnosis.reference import Reference, find_source, open_reference
from llava_trt.diagnosis.remote import examine_server
from llava_trt.diagnosis.report import render
from llava_trt.diagnosis.settings import MEASUREMENTS_FILE, REPORT_FILE, RESULT_FILE
from llava_trt.diagnosis.sides import Holder
from llava_trt.diagnosis.summary import result
from llava_trt.diagnosis.task import read_task
from llava_trt.diagnosis.traces import Store
from llava_trt.diagnosis.verdict import judge
from llava_trt.engine.cache import scratch_folder
from llava_trt.engine.manifest import Source
from llava_trt.engine.model import Model, PromptInput
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.prompt.messages import ImageSource
from llava_trt.storage import expanded, write_text


def diagnose(
    model: Any,
    data: Location | None = None,
    output: Location | None = None,
    *,
    prompt: PromptInput | None = None,
    images: Sequence[ImageSource] = (),
    reference: Model | Location | None = None,
    processor: Any = None,
    scorer: Scorer | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Find the stages at which `model` parts from transformers, and return the fields of `llava-trt diagnose --json`.

    `model` is anything that `load` takes, a loaded model, a transformers model (with its `processor`, if that is
    patched too), or a server's URL. Give a benchmark as `data`, or one `prompt` with its `images`. `scorer` is your own
    way from a reply and the options to a letter. The report goes in the folder `output`. Other keywords are flags.
    """
    model, settings, chosen, serving, reading, cluster = sort_arguments(model, processor, reference, output, options)
    task = read_task(data, prompt, images, scorer, settings, chosen)
    if cluster.ray is not None and task.prompt:
        raise UserError("--ray spreads a benchmark's rows, and --prompt is one. Leave it out.")
    if output is not None:
        _prepare_folder(folder := expanded(output))
    with ExitStack() as stack:
        scratch = Store(stack.enter_context(scratch_folder()))
        traces = settings.traces and expanded(settings.traces)
        named = None if reference is None else find_source(reference, traces, reading)

        on_cluster = None
        if cluster.ray is not None:
            from llava_trt.diagnosis.distributed import open_cluster_survey

            on_cluster = stack.enter_context(open_cluster_survey(cluster, task.questions, settings.max_new_tokens))

        def cases_for(truth: Reference, chat_only: bool = False) -> list[Case]:
            cases = task.cases(truth, chat_only)
            if on_cluster:
                on_cluster.record(truth, cases)
            return cases

        def opened(own: Source | None, rival: Holder | None = None) -> Reference:
            loaded = reference if isinstance(reference, Model) else None
            source = named or own or find_source(model, traces, reading)
            return stack.enter_context(open_reference(source, loaded, chosen, traces, scratch, rival))

        if settings.record_only:
            plan = recording_plan(model, chosen)
            truth = opened(plan.source)
            return record_traces(truth, cases_for(truth), plan, settings)
        if is_url(model):
            server, truth = stack.enter_context(Server(model, serving)), opened(None)
            precision, cases = _server_precision(chosen), cases_for(truth, chat_only=True)
            found = _begin(server.url, "a server", truth, precision, {})
            if chosen.dtype is None:
                found.skip("drift smaller than bfloat16's rounding (give the server's --dtype)")
            examine_server(server, truth, precision, cases, task.questions, settings, scorer, found)
        else:
            engine = stack.enter_context(open_candidate(model, chosen, scratch))
            truth, profile = opened(engine.source, engine.side.holder), engine.profile
            if (truth.profile.description.vision is None) != (profile.description.vision is None):
                raise UserError("Only one of the model and the reference reads images. Choose another --reference.")
            cases = cases_for(truth)
            engine = on_cluster.surveyed(engine, cases) if on_cluster else engine
            found = _begin(engine.name, profile.label, truth, profile.precision, profile.environment)
            examine(engine, truth, cases, task.questions, settings, scorer, found)
    judged = judge(found)
    fields = result(found, judged)
    if output is not None:
        write_text(folder / MEASUREMENTS_FILE, found.model_dump_json(indent=1) + "\n")
        write_text(folder / RESULT_FILE, json.dumps(fields, indent=1) + "\n")
        write_text(folder / REPORT_FILE, render(found, judged, cases, chosen))
    return fields


def _prepare_folder(folder: Path) -> None:
    """Find out now, and not after the run, that the report cannot be written."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give -o a folder.")
    taken = [path for name in (MEASUREMENTS_FILE, RESULT_FILE, REPORT_FILE) if (path := folder / name).exists()]
    if taken and not _holds_a_diagnosis(folder):
        raise UserError(f"{taken[0]} is not from a diagnosis, and would be lost. Give -o another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write to {folder}. Give -o another folder.")


def _holds_a_diagnosis(folder: Path) -> bool:
    """The measurements are written first, so they vouch for the other files."""
    try:
        return {"format_version", "checks"} <= json.loads((folder / MEASUREMENTS_FILE).read_bytes()).keys()
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _server_precision(options: LoadOptions) -> Precision:
    """Unless told otherwise, the roughest that a healthy server uses."""
    dtype = options.dtype or "bfloat16"
    return Precision(
        dtype=dtype, vision_dtype=options.vision_dtype or dtype, embeds_dtype=options.embeds_dtype or dtype
    )


def _begin(
    name: str, label: str, reference: Reference, precision: Precision, environment: Mapping[str, str]
) -> Measurements:
    environments = {"engine": dict(environment), "reference": reference.profile.environment}
    return Measurements(
        model=name, engine=label, reference=reference.source.name, environment=environments, floor=precision.name
    )
