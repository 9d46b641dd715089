"""Does `diagnose` tell a fault from 16-bit rounding, behind a plain OpenAI server that shares no code with it?

Run `python -m eval.diagnosis.rounding healthy` for the false alarms, and `python -m eval.diagnosis.rounding faults` for
the planted bugs in bfloat16. Each fails if it misses its target.
"""

import argparse
import io
import os
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from eval.diagnosis.own_bugs import BugBench, Outcome
from eval.planted.cases import Case, cases

MODELS = ("llava", "llava-siglip-qwen2", "llava-mistral", "idefics3", "experts") + ("wide",) * torch.cuda.is_available()
DTYPES = ("float32", "float16", "bfloat16")
MOST_DRIFT, MOST_INCONCLUSIVE, LEAST_FOUND = 0.01, 0.05, 0.85


def healthy_cases() -> list[Case]:
    def case(model: str, dtype: str, attention: str, logprobs: bool, given: bool) -> Case:
        name = f"{model} {dtype} {attention}" + " no-logprobs" * (not logprobs) + " no-dtype" * (not given)
        return Case(name, "healthy", model, dtype=dtype, attention=attention, logprobs=logprobs, dtype_given=given)

    return [case(*settings) for settings in product(MODELS, DTYPES, ("sdpa", "eager"), (True, False), (True, False))]


def faulty_cases() -> list[Case]:
    """The reference's attention kernel is sdpa."""
    return [replace(case, dtype="bfloat16", attention="eager") for case in cases(only="single")]


def span_mark(outcome: Outcome) -> str:
    if outcome.mark == "wrong stage":
        return "wrong span"
    return "found" if outcome.result["causes"] else outcome.result["verdict"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", choices=["healthy", "faults"])
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORDS", help="parts of the cases' names")
    arguments = parser.parse_args()
    healthy, marks = arguments.servers == "healthy", Counter[str]()
    every = healthy_cases() if healthy else faulty_cases()
    if not (chosen := [case for case in every if any(words in case.name for words in arguments.only)]):
        parser.error(f"no case's name holds {arguments.only}")
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        os.environ["LLAVA_TRT_CACHE"] = str(Path(folder) / "cache")
        for outcome in BugBench(Path(folder)).run_all(chosen, search_seconds=0, explore=None if healthy else 0):
            marks[mark := outcome.result["verdict"] if healthy else span_mark(outcome)] += 1
            print(f"{outcome.case.name}: {mark} ({outcome.seconds:.0f} s)", flush=True)
            if mark not in (("match", "noise") if healthy else ("found",)):
                print("".join(f"    {line}\n" for line in outcome.result["summary"]), end="")
    print(f"\nOf {len(chosen)} runs: {dict(marks)}")
    if healthy:
        return int(marks["drift"] > MOST_DRIFT * len(chosen) or marks["inconclusive"] > MOST_INCONCLUSIVE * len(chosen))
    return int(marks["found"] < LEAST_FOUND * len(chosen) or marks["wrong span"] > 0)


if __name__ == "__main__":
    sys.exit(main())
