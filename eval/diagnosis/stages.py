"""The planted-fault matrix: does `diagnose` name the right stage, and leave healthy candidates alone?

Run `python -m eval.diagnosis.stages`. It prints the tables in docs/diagnose.md, and fails unless 95% of the faults are
named rightly and no healthy candidate raises an alarm. Behind a plain OpenAI server, 90% must get their stage or a span
that holds it, and none a span without it.
"""

import argparse
import io
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr
from itertools import product
from pathlib import Path
from typing import Any

import torch

from eval.planted.bench import Bench, Subject
from eval.planted.faults import FAULTS, Fault
from llava_trt import Model, UserError
from llava_trt.diagnosis.stages import LANGUAGE_STAGES, STAGES
from llava_trt.engine.reference import wrap_transformers
from llava_trt.options import LoadOptions
from tests.stand_ins.servers import stand_in_server

TARGET, SERVED_TARGET = 0.95, 0.9
RECIPES = ("llava", "llava-siglip-qwen2", "llava-mistral", "idefics3", "text")
PASSES = ("match", "noise")
# On a CPU, a float16 engine stores its weights in float16 and computes in float32.
KINDS: dict[str, Callable[[Bench, Path], Any]] = {
    "onnx float32": lambda bench, source: bench.engine(source),
    "onnx float16 (storage only)": lambda bench, source: bench.engine(source, dtype="float16"),
    "torch float16, eager": lambda bench, source: _eager(bench, source, torch.float16),
    "torch bfloat16, eager": lambda bench, source: _eager(bench, source, torch.bfloat16),
}
HEALTHY = list(product(RECIPES, KINDS))
# A server runs no scorer, and the OpenAI API neither forces tokens nor asks for the prompt's logits. transformers
# forces a first token only after a prompt of one token, which no chat template gives.
_NOT_IN_A_SERVER = {
    "a forced token dropped from the config",
    "a scorer that trips on a leading space",
    "forced tokens dropped from requests",
    "a garbled first token when logits are gathered",
}
SERVED = [name for name in FAULTS if name not in _NOT_IN_A_SERVER]


def _eager(bench: Bench, source: Path, dtype: torch.dtype) -> Any:
    """The reference's attention kernel is sdpa."""
    return bench.transformers(source, dtype=dtype, attn_implementation="eager")


def run_fault(bench: Bench, fault: Fault, output: Path | None = None) -> dict[str, Any]:
    return bench.diagnose(fault.plant(bench), output)


def run_healthy(bench: Bench, recipe: str, kind: str, served: bool = False) -> dict[str, Any]:
    source = bench.checkpoint(recipe)
    subject = Subject(KINDS[kind](bench, source), source)
    return run_served(bench, subject) if served else bench.diagnose(subject)


def run_served(bench: Bench, subject: Subject) -> dict[str, Any]:
    """Behind a stand-in that offers only the OpenAI API."""
    model = subject.model
    if not isinstance(model, Model):
        model = wrap_transformers(model, None, str(subject.reference), LoadOptions())
    dtypes = {"dtype": model.settings.dtype, "embeds_dtype": model.pipeline.embeds_dtype}
    exploring = {"explore": 100} if subject.keywords.get("sweep") else {}  # Only that tries a server's lengths.
    with stand_in_server("openai", model) as url:
        return bench.diagnose(Subject(url, subject.reference, subject.keywords | dtypes | exploring))


def served_mark(fault: Fault, result: dict[str, Any]) -> str:
    """A server hides the second of two faults behind the first, so one is enough if the other is not cleared."""
    planted = {*fault.stages, *(LANGUAGE_STAGES if "language" in fault.stages else ())}
    cleared = any(result["stages"][stage] == "agrees" for stage in fault.stages)
    if any(planted.isdisjoint(cause["stages"]) for cause in result["causes"]):
        return "wrong"
    return "found" if result["causes"] and not cleared else "missed"


def named(result: dict[str, Any]) -> set[str]:
    return {cause["stage"] for cause in result["causes"]}


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _fault_table(bench: Bench, faults: list[Fault], reports: Path | None) -> int:
    _row("fault", "planted in", "named", "flips of 8", "restored")
    _row(*["---"] * 5)
    right = 0
    for fault in sorted(faults, key=lambda fault: (len(fault.stages), min(map(STAGES.index, fault.stages)))):
        result = run_fault(bench, fault, reports and reports / fault.name.replace(" ", "-"))
        right += named(result) == fault.stages
        stages = (", ".join(sorted(group, key=STAGES.index)) for group in (fault.stages, named(result)))
        _row(fault.name, *stages, result["flips"], ", ".join(str(cause["restores"]) for cause in result["causes"]))
    return right


def _served_table(bench: Bench, faults: list[Fault]) -> list[str]:
    _row("fault, behind a plain server", "result", "named")
    _row(*["---"] * 3)
    marks = []
    for fault in (fault for fault in faults if fault.name in SERVED):
        try:
            result = run_served(bench, fault.plant(bench))
            marks.append(served_mark(fault, result))
            said = "; ".join(" or ".join(cause["stages"]) for cause in result["causes"]) or result["verdict"]
        except UserError as error:
            marks.append("missed")
            said = str(error)
        _row(fault.name, marks[-1], said)
    return marks


def _healthy_table(bench: Bench, served: bool) -> int:
    """One that passes has no cause, and so no bug's name."""
    _row("model" + ", behind a plain server" * served, *KINDS)
    _row(*["---"] * (1 + len(KINDS)))
    alarms = 0
    for recipe in RECIPES:
        verdicts = [run_healthy(bench, recipe, kind, served)["verdict"] for kind in KINDS]
        alarms += sum(verdict not in PASSES for verdict in verdicts)
        _row(recipe, *verdicts)
    print(f"\n{alarms} of {len(HEALTHY)} healthy candidates raised an alarm.\n")
    return alarms


def _stages_are_right(bench: Bench, faults: list[Fault], reports: Path | None) -> bool:
    right = _fault_table(bench, faults, reports)
    print(f"\n{right} of {len(faults)} faults were given the right stages, and no other.\n")
    marks = _served_table(bench, faults)
    print(f"\n{marks.count('found')} of {len(marks)} were found, and {marks.count('wrong')} got a wrong span.\n")
    served = marks.count("found") >= SERVED_TARGET * len(marks) and "wrong" not in marks
    return right >= TARGET * len(faults) and served


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="WORDS", help="part of a fault's name, or healthy")
    parser.add_argument("--reports", type=Path, metavar="DIR", help="keep each fault's report in this folder")
    arguments = parser.parse_args()
    faults = [fault for fault in FAULTS.values() if arguments.only in fault.name]
    if not faults and arguments.only != "healthy":
        parser.error(f"no fault's name holds {arguments.only!r}")
    with tempfile.TemporaryDirectory() as name, redirect_stderr(io.StringIO()):
        os.environ["LLAVA_TRT_CACHE"] = str(Path(name) / "cache")
        bench, met = Bench(Path(name)), []
        if faults:
            met.append(_stages_are_right(bench, faults, arguments.reports))
        if arguments.only in ("", "healthy"):
            met += [not _healthy_table(bench, served) for served in (False, True)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
