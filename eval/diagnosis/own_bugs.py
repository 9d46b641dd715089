"""Does `diagnose` name a bug that is planted behind a plain OpenAI server, and leave other faults unnamed?

Run `python -m eval.diagnosis.own_bugs`. With --real FILE it plants bugs in SmolVLM-256M and asks that file's questions.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import llava_trt
from eval.planted import quiz
from eval.planted.cases import REAL_MODELS, Case, cases
from eval.planted.questions import write_questions
from eval.planted.server import serving
from tests.support import tiny

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TARGET = 0.9
"""The share of the cases that must be named."""
REPRODUCED = 0.9
"""The share of the unused rows on which a named bug must give the server's reply."""
NEW_TOKENS = 8

Mark = Literal["named and reproduced", "unnamed", "WRONG name", "wrong stage", "no drift seen"]
WRONG: tuple[Mark, ...] = ("WRONG name", "wrong stage")


@dataclass(frozen=True)
class Outcome:
    case: Case
    mark: Mark
    seconds: float
    result: dict[str, Any]


class BugBench:
    """The models, questions and traces that all cases share. `data` replaces the drawn questions."""

    def __init__(self, folder: Path, data: Path | None = None) -> None:
        self.folder = folder
        self.checkpoint = cache(self._make)
        self.questions = cache(lambda pictures: data or write_questions(folder / f"{pictures}.tsv", pictures))

    def run(self, case: Case, output: Path | None = None, **options: Any) -> Outcome:
        """`options` go to `diagnose`. The seconds include recording the reference, if no earlier case did."""
        checkpoint, data = self.checkpoint(case.model), self.questions(case.pictures)
        options = {"explore": 0, "max_new_tokens": NEW_TOKENS, "traces": self.folder / "traces" / case.model, **options}
        options = {"dtype": case.dtype if case.dtype_given else None, "tiling": case.tiling, **options}
        with serving(case.engine(checkpoint), case.logprobs) as url:
            start = time.perf_counter()
            result = llava_trt.diagnose(url, data, output, reference=checkpoint, **options)
            return Outcome(case, mark(case, result), time.perf_counter() - start, result)

    def run_all(self, chosen: list[Case], reports: Path | None = None, **options: Any) -> Iterator[Outcome]:
        for case in chosen:
            yield self.run(case, reports and reports / case.name.replace(" ", "-"), **options)

    def _make(self, model: str) -> Path | str:
        if model in REAL_MODELS:
            return SMOLVLM
        if model == "accented":
            return _accented(quiz.copy(Path(self.checkpoint("quiz")), self.folder / model))
        return {**tiny.RECIPES, "quiz": quiz.llava, "experts": _experts, "wide": _wide}[model](self.folder / model)


def _experts(folder: Path) -> Path:
    return tiny.llava(folder, decoder={"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2})


def _wide(folder: Path) -> Path:
    """Large enough that a GPU picks the kernels that it would for a real model."""
    decoder = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 6, "max_position_embeddings": 2048}
    tower = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return tiny.llava(folder, decoder=decoder | heads, vision=tower | {"image_size": 224, "patch_size": 14})


def _accented(folder: Path) -> Path:
    """Make the quiz model follow its letter with an é, which takes two tokens."""
    first, second, end = tiny.tokenizer().convert_tokens_to_ids(["Ã", "©", "</s>"])

    def chain(tensors: quiz.Tensors) -> None:
        table, head = quiz.tensor(tensors, "embed_tokens"), quiz.tensor(tensors, "lm_head")
        head[first, 1], table[first, 1], head[second, 1] = 16, -12, -16
        table[second, 0], head[end, 0], head[end, 1] = -12, -16, 0

    quiz.edit_weights(folder, chain)
    return folder


def named_bugs(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [bug for cause in result["causes"] for bug in cause.get("bugs") or [cause.get("bug")] if bug]


def mark(case: Case, result: dict[str, Any]) -> Mark:
    """A pair with only one of its bugs named is unnamed."""
    named = named_bugs(result)
    if {bug["name"] for bug in named} - {name for bug in case.bugs for name in bug.names}:
        return "WRONG name"
    stages = {stage for bug in case.bugs for stage in bug.stages}
    if "language" in stages:
        stages |= {"prefill", "decode"}
    if any(stages.isdisjoint(cause.get("stages") or [cause["stage"]]) for cause in result["causes"]):
        return "wrong stage"
    if result["verdict"] in ("match", "noise"):
        return "no drift seen"
    shown = {bug["name"] for bug in named if bug["reproduces"]["rows"] >= REPRODUCED * bug["reproduces"]["of"] > 0}
    return "named and reproduced" if shown and all(shown & set(bug.names) for bug in case.bugs) else "unnamed"


def table_row(outcome: Outcome) -> str:
    case, result = outcome.case, outcome.result
    drawn = ", ".join(f"{key}={value!r}" for parameters in case.parameters for key, value in parameters.items())
    stages = "; ".join("/".join(cause.get("stages") or [cause["stage"]]) for cause in result["causes"])
    names = ", ".join("{name} ({reproduces[rows]} of {reproduces[of]})".format(**bug) for bug in named_bugs(result))
    cells = case.name, case.model, drawn, stages or result["verdict"], names, outcome.mark, f"{outcome.seconds:.1f}"
    return "| " + " | ".join(cells) + " |"


def examine(bench: BugBench, chosen: list[Case], reports: Path | None = None, **options: Any) -> bool:
    """Print a table, and return whether the targets were met."""
    print("| planted | model | drawn | blamed | named | mark | seconds |\n" + "| --- " * 7 + "|")
    outcomes = []
    for outcome in bench.run_all(chosen, reports, **options):
        outcomes.append(outcome)
        print(table_row(outcome), flush=True)
    listed = [outcome for outcome in outcomes if any(bug.names for bug in outcome.case.bugs)]
    named = sum(outcome.mark == "named and reproduced" for outcome in listed)
    wrong = sum(outcome.mark in WRONG for outcome in outcomes)
    print(f"\n{named} of {len(listed)} cases from the catalogue were named and reproduced.")
    print(f"{wrong} of all {len(outcomes)} cases got a wrong name or a wrong stage.")
    return named >= TARGET * len(listed) and not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the bugs' parameters")
    parser.add_argument("--only", default="", metavar="WORDS", help="part of a name, or single, pair, outside, healthy")
    parser.add_argument("--real", type=Path, metavar="FILE", help="questions for SmolVLM-256M")
    parser.add_argument("--limit", type=int, help="ask only this many questions")
    parser.add_argument("--reports", type=Path, metavar="DIR", help="keep each case's report in this folder")
    arguments = parser.parse_args()
    chosen = cases(arguments.seed, arguments.only, real=arguments.real is not None)
    if not chosen:
        parser.error(f"no case's name holds {arguments.only!r}")
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        os.environ["LLAVA_TRT_CACHE"] = str(Path(folder) / "cache")
        return int(
            not examine(BugBench(Path(folder), arguments.real), chosen, arguments.reports, limit=arguments.limit)
        )


if __name__ == "__main__":
    sys.exit(main())
