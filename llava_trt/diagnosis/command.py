"""`diagnose`: from its arguments to the report."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from llava_trt.diagnosis.arguments import Location, sort_arguments
from llava_trt.diagnosis.explore.run import explore_alone
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.opening import Opener
from llava_trt.diagnosis.options import JUNIT_FILE, MEASUREMENTS_FILE, REPORT_FILE, RESULT_FILE, SUMMARY_FILE
from llava_trt.diagnosis.recheck import Recheck, is_same_folder, to_repeat
from llava_trt.diagnosis.record_only import record_only
from llava_trt.diagnosis.recording.failures import guarded
from llava_trt.diagnosis.report.folder import claim_folder, withdraw_report, write_report
from llava_trt.diagnosis.report.junit import junit
from llava_trt.diagnosis.report.markdown import markdown
from llava_trt.diagnosis.report.page import render
from llava_trt.diagnosis.report.summary import result
from llava_trt.diagnosis.run import Rounds, expected_work, interrupted, run
from llava_trt.diagnosis.task import read_task
from llava_trt.diagnosis.verdict import judge
from llava_trt.engine.model import Model, PromptInput
from llava_trt.errors import UserError
from llava_trt.progress import progress
from llava_trt.prompt.messages import ImageSource
from llava_trt.requests.cases import Scorer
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
    """Find the stages at which `model` parts from transformers, and return the fields of `llava-trt diagnose --json`.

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
        opener = Opener(arguments, task, stack)
        if arguments.settings.record_only:
            return record_only(opener, arguments)
        only = earlier.conditions if earlier else None
        if arguments.kind and arguments.kind.holds_replies:
            from llava_trt.diagnosis.logged.run import diagnose_log

            found, cases, files = diagnose_log(opener, arguments), [], dict[str, str]()
        elif arguments.alone:
            (subject, found), cases = opener.open_alone(earlier), []
            try:
                files = explore_alone(subject, arguments.loading.dtype, arguments.settings, found, only)
            except KeyboardInterrupt:
                if output is None:
                    raise
                found, files = interrupted(found), {}
        else:
            opened = opener.open(earlier)
            rounds, cases = Rounds(opened.found), opened.cases
            try:
                found, files = run(opened, task, arguments, scorer and guarded(scorer), rounds, only)
            except KeyboardInterrupt:
                if output is None:
                    raise
                found, files = rounds.so_far(), {}
        if output is None or found.interrupted:
            found.forget_files()
        if earlier:
            earlier.doubt_what_is_hidden(found)
        judged = judge(found)
        fields = result(found, judged)
        if output is not None:
            if judged.verdict not in ("match", "noise"):
                found.repeat = to_repeat(given, arguments, cases, found, judged)
            files |= {
                MEASUREMENTS_FILE: found.model_dump_json(indent=1) + "\n",
                RESULT_FILE: json.dumps(fields, indent=1) + "\n",
                REPORT_FILE: render(found, judged, cases, arguments.loading),
                JUNIT_FILE: junit(fields, gate(found)),
                SUMMARY_FILE: markdown(fields),
            }
            write_report(expanded(output), files, not found.interrupted)
    if found.interrupted:
        logger.info("What was known so far is in %s.", output)
        raise KeyboardInterrupt
    return fields
