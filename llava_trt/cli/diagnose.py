"""`llava-trt diagnose`."""

import shutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from llava_trt.cli.eval import ClusterFlags, ServerFlags
from llava_trt.cli.flags import JsonFlag, LoadFlags
from llava_trt.cli.output import Status, printable, say, say_json
from llava_trt.client.options import ServerOptions
from llava_trt.cluster.options import ClusterOptions
from llava_trt.diagnosis.options import REPORT_FILE, DiagnoseOptions
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions

STATUSES = {"match": Status.DONE, "noise": Status.DONE, "drift": Status.FAILED, "inconclusive": Status.INCONCLUSIVE}
GATE_STATUSES = {True: Status.DONE, False: Status.FAILED, None: Status.INCONCLUSIVE}
WIDEST = 110

_EXAMPLES = """\
Check a server against itself, with no data:

`llava-trt diagnose http://127.0.0.1:8000 -o report`

Compare a server with transformers, on your requests:

`llava-trt diagnose URL --reference CHECKPOINT --data log.jsonl -o report`

After a fix, ask again only what failed:

`llava-trt diagnose URL --recheck report`
"""
_COMMON = Parameter(group=Group("Examples, and the options that most people need", help=_EXAMPLES, sort_key=0))
_FURTHER = Parameter(group=Group("Further options", sort_key=1))


def run(
    model: Annotated[str, _COMMON],
    /,
    *,
    output: Annotated[Path | None, _COMMON, Parameter(name=("--output", "-o"))] = None,
    reference: Annotated[str | None, _COMMON] = None,
    data: Annotated[str | None, _COMMON] = None,
    prompt: Annotated[str | None, _COMMON, Parameter(allow_leading_hyphen=True)] = None,
    image: Annotated[list[str] | None, _COMMON, Parameter(json_list=False)] = None,
    recheck: Annotated[Path | None, _COMMON] = None,
    json: Annotated[JsonFlag, _FURTHER] = False,
    settings: Annotated[DiagnoseOptions, _FURTHER, Parameter(name="*", show_default=False)] = DiagnoseOptions(),  # noqa: B008
    mmproj: Annotated[str | None, _FURTHER] = None,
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
        prompts = count(result["rows"], "prompt")
        say(f"Recorded {result['reference']} on {prompts}. Use the traces with --traces {result['traces']}.")
    else:
        show_diagnosis(result, output)
    if settings.record_only:
        return Status.DONE
    return GATE_STATUSES[result["gate"]["passed"]] if result["gate"] else STATUSES[result["verdict"]]


def show_diagnosis(result: dict[str, Any], output: Path | None) -> None:
    """What to type comes last, where the eye rests. A command is never wrapped, so that it can be copied."""
    from llava_trt.diagnosis.report.summary import gaps

    headline, *rest = result["summary"]
    lines = [part for line in (f"{result['verdict'].upper()}: {headline}", *rest) for part in _wrapped(line)]
    if unchecked := gaps(result):
        lines += ["", "Not checked:", *(part for gap in unchecked for part in _wrapped(f"- {gap}"))]
    lines += ["", "Next:"] * bool(result["next"])
    for step in result["next"]:
        lines += [*_wrapped(f"- {step['text']}"), *[f"    {step['command']}"] * bool(step["command"])]
    say(*lines, *(["", f"Report: {output / REPORT_FILE}"] if output else []))


def _wrapped(line: str) -> list[str]:
    from llava_trt.diagnosis.report.literals import split

    if not sys.stdout.isatty():
        return [line]
    width = min(shutil.get_terminal_size().columns, WIDEST)
    glued = "".join(piece.replace(" ", "\0") if literal else piece for piece, literal in split(printable(line)))
    parts = textwrap.wrap(glued, width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
    return [part.replace("\0", " ") for part in parts]
