"""An engine's speed against transformers in float32, as ratios measured in one run.

python -m eval.speed.backend [--model MODEL] [--backend NAME] [--json]
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from eval.speed.contestants import Contestant, Ours, Transformers, decode_rate, medians, new_picture
from eval.speed.targets import Row, show
from llava_trt.checkpoint.reader import read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.cores import usable_cores
from llava_trt.engine.build import write_engine
from llava_trt.engine.plan import plan_build
from llava_trt.engine.publish import staged
from llava_trt.options import BackendName, BuildOptions

QUESTION = "Describe this picture in detail."
NEW_TOKENS = 64


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def build_seconds(model: str, backend: BackendName) -> float:
    """A whole build but for its self-check, flushed to disk."""

    def build(parent: Path) -> None:
        plan = plan_build(locate(model), backend, BuildOptions())
        checkpoint = read_checkpoint(plan.source)
        with staged(parent / "engine") as folder:
            write_engine(plan, checkpoint, plan.settings(checkpoint.description), folder)

    with tempfile.TemporaryDirectory() as parent:
        return seconds(partial(build, Path(parent)))


def measure(model: str, backend: BackendName, threads: int, rounds: int) -> dict[str, float]:
    on_cpu = backend == "onnx"
    load_transformers = partial(Transformers, model, threads, "cpu" if on_cpu else "cuda")
    load_ours = partial(Ours, model, backend=backend, **({"threads": threads} if on_cpu else {}))
    sides: dict[str, Contestant] = {"transformers": load_transformers(), "engine": load_ours()}
    if on_cpu:
        sides["int8"] = load_ours(weights="int8")
    picture = new_picture()
    lengths = {name: side.answer([QUESTION], picture, 4)[0].prompt_tokens for name, side in sides.items()}  # Warm up.
    if len(set(lengths.values())) > 1:
        raise SystemExit(f"The sides disagree on the prompt's length: {lengths}")

    def rate(name: str, streams: int) -> float:
        questions = [QUESTION] if streams == 1 else [f"{index}. {QUESTION}" for index in range(streams)]
        return decode_rate(sides[name].answer(questions, picture, NEW_TOKENS))

    def first_token(name: str) -> float:
        return sides[name].answer([QUESTION], new_picture(), 1)[0].token_times[0]

    measures: dict[str, Callable[[], float]] = {f"{name} decode": partial(rate, name, 1) for name in sides}
    measures |= {f"{name} first token": partial(first_token, name) for name in ("transformers", "engine")}
    measures["engine 8 streams"] = partial(rate, "engine", 8)
    if on_cpu:
        measures |= {"build": partial(build_seconds, model, backend), "load": partial(seconds, load_transformers)}
    return medians(rounds, measures) | {"prompt tokens": lengths["engine"]}


# work, unit, our figure, its baseline, the target for their ratio, and whether that is a floor or a ceiling
ROWS = [
    ("decode, against transformers", "tokens/s", "engine decode", "transformers decode", 1.8, ">="),
    ("decode in int8, against transformers", "tokens/s", "int8 decode", "transformers decode", 4.0, ">="),
    ("time to first token, against transformers", "s", "engine first token", "transformers first token", 1.0, "<="),
    ("8 streams, against one", "tokens/s", "engine 8 streams", "engine decode", 3.0, ">="),
    ("build, against a load in transformers", "s", "build", "load", 5.0, "<="),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--backend", default="onnx", choices=["onnx", "tensorrt", "trtllm"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    figures = measure(arguments.model, arguments.backend, arguments.threads, arguments.rounds)
    rows = [
        Row(work, unit, figures[ours], figures[baseline], sense, target)
        for work, unit, ours, baseline, target, sense in ROWS
        if ours in figures
    ]
    prompt_tokens = figures["prompt tokens"]
    if arguments.json:
        print(json.dumps(vars(arguments) | {"prompt_tokens": prompt_tokens, "rows": [row.as_json() for row in rows]}))
        return
    print(f"{arguments.model} on {arguments.backend}, {arguments.threads} threads, {prompt_tokens} prompt tokens")
    show(rows)


if __name__ == "__main__":
    main()
