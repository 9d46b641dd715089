"""What the default exploration costs, as a multiple of diagnosing 40 prompts.

    python -m eval.speed.exploring QUESTIONS [--limit QUESTIONS]

The model is SmolVLM-256M with one tile an image, on `onnx` in float32, built beforehand. Both parts are timed in one
diagnosis with no traces. Exits with 1 if exploring takes longer than the rest.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import llava_trt
from eval.engines.llama_build import MODEL
from eval.speed.diagnosing import ONNX, build, in_fresh_process
from llava_trt.diagnosis.explore import run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int, default=10, help="as many questions as make at most 40 prompts")
    arguments, explore, moments = parser.parse_args(), run.explore, list[float]()

    def timed(*given: Any) -> dict[str, str]:
        moments.append(time.perf_counter())
        files = explore(*given)
        moments.append(time.perf_counter())
        return files

    in_fresh_process(build)
    with tempfile.TemporaryDirectory() as traces, patch.object(run, "explore", timed):
        start = time.perf_counter()
        result = llava_trt.diagnose(MODEL, arguments.data, limit=arguments.limit, traces=traces, **ONNX)
    exploring = moments[1] - moments[0]
    rest = time.perf_counter() - start - exploring
    print(*result["summary"], sep="\n")
    print(f"{result['rows']} prompts take {rest:.0f} s, and exploring {exploring:.0f} s: {exploring / rest:.2f} times.")
    return int(exploring > rest)


if __name__ == "__main__":
    sys.exit(main())
