"""`llava-trt diagnose`."""

import shutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from llava_trt.cli.eval import ClusterFlags, ServerFlags
from llava_trt.cli.flags import JsonFlag, LoadFlags
from llava_trt.cli.output import Status, say, say_json
from llava_trt.client.options import ServerOptions
from llava_trt.cluster.options import ClusterOptions
from llava_trt.diagnosis.options import REPORT_FILE, DiagnoseOptions
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions

STATUSES = {"match": Status.DONE, "noise": Status.DONE, "drift": Status.FAILED, "inconclusive": Status.INCONCLUSIVE}
GATE_STATUSES = {True: Status.DONE, False: Status.FAILED, None: Status.INCONCLUSIVE}
WIDEST = 110


def run(
    model: str,
    /,
    *,
    data: str | None = None,
    prompt: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    image: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    reference: str | None = None,
    mmproj: str | None = None,
    recheck: Path | None = None,
    output: Annotated[Path | None, Parameter(name=("--output", "-o"))] = None,
    settings: Annotated[DiagnoseOptions, Parameter(name="*", show_default=False)] = DiagnoseOptions(),  # noqa: B008
    json: JsonFlag = False,
    options: LoadFlags = LoadOptions(),  # noqa: B008
    server: ServerFlags = ServerOptions(),  # noqa: B008
    cluster: ClusterFlags = ClusterOptions(),  # noqa: B008
) -> Status:
    """Find the stage at which an engine parts from its reference, and count the answers that it costs.

    Parameters
    ----------
    model
        A hub id, an OpenAI-style URL, a GGUF file, a log with its replies, or the folder of a checkpoint, an
        engine or dumped tensors. trtllm:CHECKPOINT is NVIDIA's own pipeline for that checkpoint.
    data
        A file of questions, open prompts or logged requests, or a benchmark's name such as MMBench_DEV_EN.
        Default: requests of our own.
    prompt
        One question, in place of --data.
    image
        An image for --prompt. Repeat the flag for several.
    reference
        The checkpoint that transformers runs, or another engine's URL or folder. Default: the checkpoint that the
        engine was built from. With none, a URL is held against itself, or against the recording in --traces.
    mmproj
        For a GGUF file, the file that holds its tower and projector.
    recheck
        The folder of an earlier report. Only what failed there is asked, to see whether it is mended.
    output
        The folder for the report.
    """
    if output is None and recheck is None and not settings.record_only:
        raise UserError("The report needs a folder. Give one with -o.")
    from llava_trt.diagnosis.command import diagnose
    from llava_trt.wording import count

    given = {
        name: value
        for flags in (settings, options, server, cluster)
        for name, value in flags.model_dump(exclude_unset=True).items()
    }
    given |= {} if mmproj is None else {"mmproj": mmproj}
    result = diagnose(
        model, data, output, prompt=prompt, images=image or (), reference=reference, recheck=recheck, **given
    )
    if json:
        say_json(result)
    elif settings.record_only:
        rows = count(result["rows"], "row")
        say(f"Recorded {result['reference']} on {rows}. Use the traces with --traces {result['traces']}.")
    else:
        show_diagnosis(result, output)
    if settings.record_only:
        return Status.DONE
    return GATE_STATUSES[result["gate"]["passed"]] if result["gate"] else STATUSES[result["verdict"]]


def show_diagnosis(result: dict[str, Any], output: Path | None) -> None:
    headline, *rest = result["summary"]
    lines = [f"{result['verdict'].upper()}: {headline}", *rest]
    if result["not_checked"]:
        lines.append(f"Not checked: {'; '.join(result['not_checked'])}.")
    if sys.stdout.isatty():
        width = min(shutil.get_terminal_size().columns, WIDEST)
        wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_on_hyphens=False)
        lines = [part for line in lines for part in wrapper.wrap(line)]
    say(*lines)
    if output:
        say(f"Report: {output / REPORT_FILE}")
