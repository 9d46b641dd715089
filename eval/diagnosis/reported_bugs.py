"""Does `diagnose` name the bugs of public reports, which were planted with no sight of the search?

    python -m eval.diagnosis.reported_bugs practice|held_out|fresh [--dtype bfloat16]

It prints each named bug beside the truth. A name counts if it lies in the right stage and reproduces the engine:
its answers or, since rounding tips many of a random model's in 16 bits, all its odds and tokens up to rounding.
"""

import argparse
import io
import os
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import llava_trt
from eval.diagnosis.own_bugs import REPRODUCED
from eval.planted import reported
from eval.planted.questions import write_questions
from eval.planted.server import serving

TARGETS = {"float32": 0.8, "bfloat16": 0.6}
DECODER = ("language", "prefill", "decode")
NAMED = "named and reproduced"


def mark(bug: reported.Reported, result: dict[str, Any]) -> str:
    stages = {*bug.stages, *DECODER * (not bug.stages.isdisjoint(DECODER))}
    named = [cause for cause in result["causes"] if cause["bug"]]
    if any(stages.isdisjoint(cause["stages"]) for cause in named):
        return "named in another stage"
    proofs = [cause["bug"]["reproduces"] for cause in named]
    if any(max(proof["rows"], proof["within_rounding"]) >= REPRODUCED * proof["of"] for proof in proofs):
        return NAMED
    if any(cause["candidates"] for cause in result["causes"]):
        return "one of several candidates"
    return "unnamed" if result["causes"] else result["verdict"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("half", choices=["practice", "held_out", "fresh"])
    parser.add_argument("--dtype", choices=TARGETS, default="float32")
    parser.add_argument("--only", nargs="+", type=int, metavar="NUMBER")
    parser.add_argument("--search-seconds", type=float, default=300)
    arguments = parser.parse_args()
    bugs = dict(enumerate(getattr(reported, arguments.half).BUGS))
    marks = Counter[str]()
    with tempfile.TemporaryDirectory() as name, redirect_stderr(io.StringIO()):
        os.environ["LLAVA_TRT_CACHE"] = str((folder := Path(name)) / "cache")
        data = write_questions(folder / "questions.tsv", "plain")
        options = {"dtype": arguments.dtype, "max_new_tokens": 12, "search_seconds": arguments.search_seconds}
        for number in arguments.only or bugs:
            with serving(reported.make_engine(folder, bug := bugs[number], arguments.dtype)) as url:
                reference = reported.checkpoint(folder, bug.model)
                result = llava_trt.diagnose(url, data, reference=reference, **options)
            marks[outcome := mark(bug, result)] += 1
            print(f"{number}. {bug.truth}\n    {outcome} ({(result['search'] or {}).get('seconds')} s)")
            for cause in result["causes"]:
                print(f"    {'/'.join(cause['stages'])}: {cause['bug'] or cause['candidates'] or None}", flush=True)
            print("".join(f"    Not checked: {gap}\n" for gap in result["not_checked"] if "search" in gap), end="")
    print(f"\nOf {marks.total()} bugs: {dict(marks)}")
    return int(marks[NAMED] < TARGETS[arguments.dtype] * marks.total() or marks["named in another stage"] > 0)


if __name__ == "__main__":
    sys.exit(main())
