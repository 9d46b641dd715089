"""Does `diagnose` find a bug that needs a trigger, when it is given no data?

Run `python -m eval.diagnosis.triggers`. Each bug of `planted/triggered` is planted behind a plain OpenAI server. With a
reference in float32, it fails if it misses its target.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import llava_trt
from eval.diagnosis.own_bugs import BugBench
from eval.planted.server import serving
from eval.planted.triggered import TRIGGERED, long_checkpoint, make_engine
from eval.planted.triggered.family import Triggered

TARGET = 0.9
FOUND = "found and shrunk"


class Outcome(NamedTuple):
    mark: str
    result: dict[str, Any]
    statuses: tuple[int, int] | None
    """Of its script, on the faulty server and on a healthy one."""


def run(bench: BugBench, bug: Triggered, folder: Path, dtype: str = "float32", reference: bool = True) -> Outcome:
    options: dict[str, Any] = {"reference": long_checkpoint(bench, bug.model), "search_seconds": 0} if reference else {}
    with serving(make_engine(bench, bug, dtype)) as url:
        result = llava_trt.diagnose(url, output=folder, dtype=dtype, **options)
        stages = {*bug.stages, *("prefill", "decode") * ("language" in bug.stages)}
        right = [cause for cause in result["causes"] if stages & set(cause["stages"])]
        if len(right) < len(result["causes"]):
            return Outcome("wrong span" + " too" * bool(right), result, None)
        if not (triggers := [cause["trigger"] for cause in right if cause["trigger"]]):
            return Outcome("found, not shrunk" if right else result["verdict"], result, None)
        faulty = script_status(folder / triggers[0]["script"], url)
    with serving(make_engine(bench, bug, dtype, planted=False)) as url:
        return Outcome(FOUND, result, (faulty, script_status(folder / triggers[0]["script"], url)))


def script_status(script: Path, url: str) -> int:
    """With no package but the standard library."""
    return subprocess.run([sys.executable, "-I", "-S", script, url], capture_output=True, check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--no-reference", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORDS", help="a family, or parts of titles")
    arguments = parser.parse_args()
    chosen = [bug for bug in TRIGGERED if any(words in bug.title or words == bug.family for words in arguments.only)]
    marks, scripts = Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        os.environ["LLAVA_TRT_CACHE"] = str(Path(folder) / "cache")
        bench = BugBench(Path(folder))
        for bug in chosen:
            start = time.perf_counter()
            outcome = run(bench, bug, Path(folder) / "report", arguments.dtype, not arguments.no_reference)
            marks[outcome.mark] += 1
            scripts += outcome.statuses == (1, 0)
            print(f"{bug.title}: {outcome.mark}, script {outcome.statuses} ({time.perf_counter() - start:.0f} s)")
            for cause in outcome.result["causes"]:
                print(f"    {'/'.join(cause['stages'])}: {(cause['trigger'] or {}).get('description')}", flush=True)
    print(f"\nOf {len(chosen)} bugs: {dict(marks)}. {scripts} scripts tell the faulty server from a healthy one.")
    return int(arguments.dtype == "float32" and not arguments.no_reference and marks[FOUND] < TARGET * len(chosen))


if __name__ == "__main__":
    sys.exit(main())
