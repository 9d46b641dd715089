"""What to do next, with commands that can be typed as they are."""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from llava_trt.client.options import is_url
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.options import (
    BUG_REPORT_FILE,
    PRIVATE_DATA_FILE,
    SCRIPT_DATA_FILE,
    SCRIPT_FILE,
    SCRIPT_STEPS_FILE,
    DiagnoseOptions,
)
from llava_trt.diagnosis.report import summary
from llava_trt.diagnosis.report.summary import Step
from llava_trt.diagnosis.verdict import Judged
from llava_trt.options import flag_for
from llava_trt.wording import listed

_NOT_FOR_A_RECHECK = ("allow_flips", "allow_kl", "search_seconds")
_NOT_OF_THE_ENGINE = {*DiagnoseOptions.model_fields, "data", "prompt", "images", "reference", "scorer", "tiling"}


@dataclass(frozen=True)
class Run:
    """How the diagnosis was asked for, and what it wrote."""

    given: Mapping[str, Any]
    """The keywords of `diagnose`, with `model`."""
    folder: Path
    files: Collection[str]
    can_ask: bool
    """False for a dump or a log."""

    @property
    def other_folder(self) -> Path:
        """For the next diagnosis, which would otherwise replace the report that --recheck reads."""
        stem = self.folder / "report" if self.folder.name in ("", "..") else self.folder
        return next(path for number in count(2) if not os.path.lexists(path := Path(f"{stem}-{number}")))

    def python(self, script: str, *words: str) -> str:
        path = str(self.folder / script)
        return shlex.join(["python", "./" * path.startswith("-") + path, *words])


def next_steps(found: Measurements, judged: Judged, run: Run) -> list[Step]:
    steps = list(_files(found, judged, run))
    if judged.verdict == "inconclusive":
        return steps + _again(
            found, run, "Follow the advice above, and diagnose again", summary.remedy(found, judged)[1]
        )
    if judged.verdict == "drift":
        steps += _after_a_fault(found, judged, run)
    elif found.earlier is not None:
        return steps + _again(found, run, "Diagnose all of your data", {"search_seconds": None})
    if not found.reference:
        text = "To compare the engine with transformers, name its checkpoint in the place of CHECKPOINT"
        return steps + _again(found, run, text, {"reference": "CHECKPOINT", "search_seconds": None})
    if found.against_engine:
        return steps
    if found.own_data:
        text = "To count the changed answers among your own requests, name their file in the place of FILE"
        return steps + _again(found, run, text, {"data": "FILE", "search_seconds": None})
    if run.can_ask and not (judged.causes or run.given.get("sweep") or gate(found)):
        text = "If you want to look further, try longer prompts and more conditions"
        return steps + _again(found, run, text, {"sweep": True, "explore": None})
    return steps


def _files(found: Measurements, judged: Judged, run: Run) -> Iterator[Step]:
    if SCRIPT_FILE in run.files:
        text = f"To see the bug without the engine, run {SCRIPT_FILE}. It plants the same bug in transformers."
        yield Step(text, run.python(SCRIPT_FILE), (SCRIPT_FILE,))
        public = (BUG_REPORT_FILE, SCRIPT_FILE, SCRIPT_STEPS_FILE, SCRIPT_DATA_FILE)
        text = f"To tell the engine's makers, send them {listed(public)}. They hold none of your data."
        if PRIVATE_DATA_FILE in run.files:
            text += f" To run the script they also need {PRIVATE_DATA_FILE}, which holds your words and pictures."
        yield Step(text, None, public)
    for one in (one for cause in judged.causes for one in cause.conditions):
        if not ((trigger := one.trigger) and trigger.request):
            continue
        text = f"The request in {trigger.request} fails with {one.name}."
        text += f" The nearest that passes is in {trigger.neighbour}." * bool(trigger.neighbour)
        text += f" {trigger.script} sends it to a server, and says whether it still fails." * bool(trigger.script)
        command = trigger.script and run.python(trigger.script, found.model if is_url(found.model) else "URL")
        yield Step(text, command, tuple(filter(None, [trigger.request, trigger.neighbour, trigger.script])))


def _after_a_fault(found: Measurements, judged: Judged, run: Run) -> list[Step]:
    if found.logged:
        text = "To count the changed answers, put the engine's address in the place of URL"
        return _again(found, run, text, {"model": "URL", "data": run.given["model"]})
    if advised := summary.advised(found, judged):
        return advised + [check for step in advised for check in _check_build(found, run, step.command or "")]
    if (budget := gate(found)) and budget.passed:
        return []
    known = dict.fromkeys([*_NOT_FOR_A_RECHECK, *(found.repeat.keywords if found.repeat else ())])
    if found.against_engine:
        known.pop("reference", None)
    command = _diagnose(found, {**run.given, **known, "recheck": run.folder})
    text = (
        f"After you change the engine{'' if run.can_ask else ' and write the dump again'}, see whether that mended it"
    )
    return [
        Step(
            f"{text}. This asks only what failed."
            if command
            else f"{text}, by diagnosing with --recheck and this report's folder.",
            command,
        )
    ]


def _check_build(found: Measurements, run: Run, command: str) -> list[Step]:
    """A quantised engine always differs, so the new one is held to the budget that it was built for."""
    flags = dict(pairwise(shlex.split(command)))
    if not {"-o", "--max-kl"} <= flags.keys():
        return []
    given = {name: value for name, value in run.given.items() if name in _NOT_OF_THE_ENGINE}
    changes = {"model": flags["-o"], "allow_kl": flags["--max-kl"], "output": run.other_folder}
    return [Step("Then diagnose the new engine, with the same limit as --allow-kl.", _diagnose(found, given | changes))]


def _again(found: Measurements, run: Run, text: str, changes: Mapping[str, Any]) -> list[Step]:
    if command := _diagnose(found, {**run.given, **changes, "output": run.other_folder}):
        return [Step(f"{text}.", command)]
    flags = " ".join(_flags(changes))
    return [Step(f"{text}. Add {flags} to your command.")] * bool(flags)


def _diagnose(found: Measurements, given: dict[str, Any]) -> str | None:
    """None if only Python can say it, or if it would repeat a prompt. A report is shared, so it never holds a key."""
    given = {name: value for name, value in given.items() if value is not None and name != "api_key"}
    for name, without_password in (("model", found.model), ("reference", found.reference)):
        if is_url(given.get(name)):
            given[name] = without_password
    values = [one for value in given.values() for one in (value if isinstance(value, tuple | list) else [value])]
    if "prompt" in given or not all(isinstance(value, str | int | float | os.PathLike) for value in values):
        return None
    return shlex.join(["llava-trt", "diagnose", str(given.pop("model")), *_flags(given)])


def _flags(keywords: Mapping[str, Any]) -> Iterator[str]:
    for name, given in keywords.items():
        for value in given if isinstance(given, tuple | list) else [given] * (given is not None):
            if isinstance(value, bool):
                yield flag_for(name if value else f"no_{name}")
            else:
                yield from ("-o" if name == "output" else flag_for(name), str(value))
