"""`diagnose`: from its arguments to the report."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from llava_trt.diagnosis.arguments import Arguments, Location, sort_arguments
from llava_trt.diagnosis.explore.run import explore_alone
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.opening import Opener
from llava_trt.diagnosis.options import JUNIT_FILE, MEASUREMENTS_FILE, REPORT_FILE, RESULT_FILE, SUMMARY_FILE
from llava_trt.diagnosis.peer.run import Match
from llava_trt.diagnosis.recheck import Recheck, is_same_folder, to_repeat
from llava_trt.diagnosis.record_only import record_only
from llava_trt.diagnosis.recording.failures import guarded
from llava_trt.diagnosis.report.fields import result
from llava_trt.diagnosis.report.folder import claim_folder, withdraw_report, write_report
from llava_trt.diagnosis.report.junit import junit
from llava_trt.diagnosis.report.markdown import markdown
from llava_trt.diagnosis.report.page import render
from llava_trt.diagnosis.report.steps import Run, next_steps
from llava_trt.diagnosis.run import Rounds, expected_work, interrupted, run
from llava_trt.diagnosis.task import read_task
from llava_trt.diagnosis.verdict import judge
from llava_trt.engine.model import Model, PromptInput
from llava_trt.errors import UserError
from llava_trt.progress import progress
from llava_trt.prompt.messages import ImageSource
from llava_trt.requests.cases import Case, Scorer
from llava_trt.requests.reading import Data
from llava_trt.storage import expanded

logger = logging.getLogger(__name__)

_NOT_FLAGS = ("data", "prompt", "images", "reference", "scorer")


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
    recheck: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Find the stages at which `model` parts from its reference, and return the fields of `llava-trt diagnose --json`.

    `model` is anything that `load` takes, a loaded model, a transformers model (with its `processor`, if that is
    patched too), a server's URL, a dump or a `Subject`. Give a benchmark as `data`, one `prompt` with its
    `images`, or neither. `scorer` is your own way from a reply and the options to a letter. The report goes in the
    folder `output`. With an earlier report's folder as `recheck`, only what failed there is asked. Other keywords are
    flags.
    """
    if output is not None:
        if recheck is not None and is_same_folder(recheck, output):
            raise UserError(
                "-o would replace the report that --recheck reads. Give it another folder, or leave it out."
            )
        withdraw_report(expanded(output))
    given = {"data": data, "prompt": prompt, "images": images, "reference": reference, "scorer": scorer, **options}
    if earlier := None if recheck is None else Recheck(recheck):
        given = earlier.completed(model, given)
    options = {name: value for name, value in given.items() if name not in _NOT_FLAGS}
    arguments = sort_arguments(model, processor, given["reference"], output, options)
    task = read_task(given["data"], given["prompt"], given["images"], scorer, arguments)
    with ExitStack() as stack:
        if output is not None:
            stack.enter_context(claim_folder(expanded(output)))
        stack.enter_context(progress("Diagnosing", expected_work(task), announced=False))
        if arguments.settings.record_only:
            if arguments.against_engine:
                return Match(arguments, task, stack).record()
            return record_only(Opener(arguments, task, stack), arguments)
        work = _begin(arguments, task, scorer, earlier, stack)
        try:
            found, files = work.run()
        except KeyboardInterrupt:
            if output is None or work.so_far is None:
                raise
            found, files = work.so_far(), {}
        if output is None or found.interrupted:
            found.forget_files()
        if earlier:
            earlier.doubt_what_is_hidden(found)
        judged = judge(found)
        fields = result(found, judged)
        if output is not None:
            if judged.verdict not in ("match", "noise"):
                found.repeat = to_repeat(given, arguments, work.cases, found, judged)
            can_ask = not arguments.kind or "requests" in arguments.kind.takes
            asked = Run({"model": model, **given}, Path(expanded(output)), files, can_ask)
            fields["next"] = [step.fields() for step in next_steps(found, judged, asked)]
            files |= {
                MEASUREMENTS_FILE: found.model_dump_json(indent=1) + "\n",
                RESULT_FILE: json.dumps(fields, indent=1) + "\n",
                REPORT_FILE: render(found, judged, fields, work.cases, arguments.loading),
                JUNIT_FILE: junit(fields, gate(found)),
                SUMMARY_FILE: markdown(fields),
            }
            write_report(expanded(output), files, not found.interrupted)
    if found.interrupted:
        logger.info("What was known so far is in %s.", output)
        raise KeyboardInterrupt
    return fields


class _Work(NamedTuple):
    cases: list[Case]
    run: Callable[[], tuple[Measurements, dict[str, str]]]
    """Gives the measurements, and the files that go with them."""
    so_far: Callable[[], Measurements] | None
    """For a run that is interrupted."""


def _begin(arguments: Arguments, task: Data, scorer: Scorer | None, earlier: Recheck | None, stack: ExitStack) -> _Work:
    if arguments.against_engine:
        if scorer:
            raise UserError("A scorer needs transformers as the reference. Leave it out.")
        match = Match(arguments, task, stack, earlier)
        return _Work(match.cases, lambda: (match.found, match.run()), partial(interrupted, match.found))
    opener, only = Opener(arguments, task, stack), earlier.conditions if earlier else None
    if arguments.kind and arguments.kind.holds_replies:
        from llava_trt.diagnosis.logged.run import diagnose_log

        return _Work([], lambda: (diagnose_log(opener, arguments), {}), None)
    if arguments.alone:
        subject, found = opener.open_alone(earlier)
        explore = partial(explore_alone, subject, arguments.loading.dtype, arguments.settings, found, only)
        return _Work([], lambda: (found, explore()), partial(interrupted, found))
    opened = opener.open(earlier)
    rounds = Rounds(opened.found)
    whole = partial(run, opened, task, arguments, scorer and guarded(scorer), rounds, only)
    return _Work(opened.cases, whole, rounds.so_far)
