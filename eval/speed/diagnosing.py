"""What a diagnosis costs, as a multiple of both sides answering each prompt once with `eval`.

    python -m eval.speed.diagnosing QUESTIONS [--limit QUESTIONS] [--only healthy llama-server] [--output FOLDER]

The model is SmolVLM-256M with one tile an image. The healthy engine is `onnx` in float32, and is built beforehand.
llama-server is the build of eval/engines/llama_build.py that is patched to send one tile. Each measurement is a fresh
process with no traces, and gets a fresh server. Exits with 1 if a target is missed.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import llava_trt
from eval.engines.llama_build import MODEL, ONE_TILE, gguf
from eval.engines.llama_server import llama_server
from eval.speed.mmbench import measure

TARGETS = {"healthy": 1.3, "llama-server": 2.0}
ONNX = {"backend": "onnx", "tiling": False, "max_seq_len": 1024}
# One request at a time is its fastest setting here, since its cache then holds the picture of the prompt before.
SERVER = {"concurrency": 1}


class FirstFinding(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.started, self.seconds = time.perf_counter(), None

    def emit(self, record: logging.LogRecord) -> None:
        if self.seconds is None and record.getMessage().startswith("Found so far"):
            self.seconds = time.perf_counter() - self.started


def build() -> dict[str, Any]:
    llava_trt.load(MODEL, **ONNX).close()
    return {}


def diagnose(*arguments: Any, **options: Any) -> dict[str, Any]:
    logger = logging.getLogger("llava_trt")
    logger.setLevel(logging.INFO)
    logger.addHandler(first := FirstFinding())
    return llava_trt.diagnose(*arguments, **options) | {"first_finding": first.seconds}


def in_fresh_process(function: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
    return measure(partial(function, *arguments, **options))


@contextmanager
def subject(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if name == "healthy":
        in_fresh_process(build)
        yield MODEL, ONNX
        return
    with llama_server(ONE_TILE, gguf("f16"), gguf("mmproj")) as url:
        yield url, SERVER


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int, help="questions")
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--output", type=Path, help="keep the reports here")
    arguments = parser.parse_args()
    asked, met = {"data": arguments.data, "limit": arguments.limit}, True
    reference = in_fresh_process(llava_trt.evaluate, MODEL, **asked, backend="hf", tiling=False)["seconds"]
    for name in arguments.only:
        with subject(name) as (model, options):
            engine = in_fresh_process(llava_trt.evaluate, model, **asked, **options)["seconds"]
        with subject(name) as (model, options), tempfile.TemporaryDirectory() as traces:
            options = options | {"reference": MODEL, "tiling": False, "traces": traces, "explore": 0}
            result = in_fresh_process(
                diagnose, model, **asked, output=arguments.output and arguments.output / name, **options
            )
        cost, first = result["seconds"] / (engine + reference), result["first_finding"]
        met &= cost <= TARGETS[name]
        print(
            *result["summary"],
            f"{name}: eval takes {engine:.0f} s, and {reference:.0f} s on hf.",
            f"The diagnosis takes {result['seconds']:.0f} s"
            + (f", with a first finding after {first:.0f} s" if first else "")
            + f". That is {cost:.2f} times their sum (target: at most {TARGETS[name]:g}).\n",
            sep="\n",
            flush=True,
        )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
