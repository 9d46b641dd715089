"""A diagnosis from start to finish: open the subject and the reference, examine, judge, report."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from llava_trt.diagnosis.arguments import Location, sort_arguments
from llava_trt.diagnosis.checks.dtype import doubt_assumed_rounding, find_precision
from llava_trt.diagnosis.checks.examine import examine
from llava_trt.diagnosis.checks.quantised import explain_quantising
from llava_trt.diagnosis.checks.resizer import with_same_resizer
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.opening import Opener
from llava_trt.diagnosis.options import JUNIT_FILE, MEASUREMENTS_FILE, REPORT_FILE, RESULT_FILE, SUMMARY_FILE
from llava_trt.diagnosis.record_only import record_only
from llava_trt.diagnosis.recording.failures import guarded
from llava_trt.diagnosis.report.folder import claim_folder, withdraw_report, write_report
from llava_trt.diagnosis.report.junit import junit
from llava_trt.diagnosis.report.markdown import markdown
from llava_trt.diagnosis.report.page import render
from llava_trt.diagnosis.report.summary import result
from llava_trt.diagnosis.task import read_task
from llava_trt.diagnosis.verdict import judge
from llava_trt.engine.model import Model, PromptInput
from llava_trt.prompt.messages import ImageSource
from llava_trt.requests.cases import Scorer
from llava_trt.storage import expanded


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
    patched too), a server's URL, a dump or a `Subject`. Give a benchmark as `data`, or one `prompt` with its
    `images`. `scorer` is your own way from a reply and the options to a letter. The report goes in the folder `output`.
    Other keywords are flags.
    """
    if output is not None:
        withdraw_report(expanded(output))
    arguments = sort_arguments(model, processor, reference, output, options)
    task = read_task(data, prompt, images, scorer, arguments)
    scorer = scorer and guarded(scorer)
    with ExitStack() as stack:
        if output is not None:
            stack.enter_context(claim_folder(expanded(output)))
        opener = Opener(arguments, task, stack)
        if arguments.settings.record_only:
            return record_only(opener, arguments)
        subject, cases, found = opener.open()
        precision, assumed = find_precision(subject, cases, arguments.loading, found)
        subject = with_same_resizer(subject, cases, found)
        study = examine(subject, cases, task.questions, precision, arguments.settings, scorer, found)
        if assumed:
            doubt_assumed_rounding(found, assumed)
        known = {"language"} if explain_quantising(study, task.name, arguments.settings) else set()
        judged, for_outsiders = judge(found), {}
        unknown = judged.unexplained or any(cause.stage not in known for cause in judged.causes)
        if unknown and arguments.settings.search_seconds:
            from llava_trt.diagnosis.bugs.naming import name_bugs  # It imports torch, which traces can do without.

            for_outsiders = name_bugs(study, arguments.settings.search_seconds)
            judged = judge(found)
        fields = result(found, judged)
        if output is not None:
            report = {
                MEASUREMENTS_FILE: found.model_dump_json(indent=1) + "\n",
                RESULT_FILE: json.dumps(fields, indent=1) + "\n",
                REPORT_FILE: render(found, judged, cases, arguments.loading),
                JUNIT_FILE: junit(fields, gate(found)),
                SUMMARY_FILE: markdown(fields),
            }
            write_report(expanded(output), report | for_outsiders)
    return fields
