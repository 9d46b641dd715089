"""The error and speed of each kind of vision tower, on each back end and precision that runs on this machine.

python vision/towers.py [CHECKPOINT ...] [--size tiny|base|large] [--repeats N] [--json]

With no checkpoint, it measures CLIP, SigLIP and OpenCLIP towers with seeded random weights.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import llava_trt
from llava_trt.cli.output import note, say_table
from llava_trt.numerics.metrics import tensor_error
from llava_trt.vision.pixels import ImageFile
from tests.support import tiny, tiny_original

KINDS = {"CLIP": "clip", "SigLIP": "siglip", "OpenCLIP": "open-clip-gelu"}
SIZES = {
    "tiny": tiny.TOWER,
    "base": dict(zip(tiny.TOWER, (768, 3072, 12, 12, 224, 16), strict=True)),
    "large": dict(zip(tiny.TOWER, (1024, 4096, 24, 16, 336, 14), strict=True)),
}
# trtllm runs its tower on tensorrt. The first is the reference.
SETTINGS = [
    *(("hf", dtype) for dtype in ("float32", "float16", "bfloat16")),
    *(("onnx", dtype) for dtype in ("float32", "float16", "bfloat16", "int16", "int8")),
    *(("tensorrt", dtype) for dtype in ("float32", "float16", "bfloat16")),
]


def measure(tower: str, checkpoint: str | Path, repeats: int) -> Iterator[dict[str, Any]]:
    """Every setting gets the reference's pixels for one tile."""
    pixels = expected = None
    for backend, precision in SETTINGS:
        option = {"vision_weights" if precision.startswith("int") else "vision_dtype": precision}
        row = {"tower": tower, "backend": backend, "precision": precision}
        try:
            model = llava_trt.load(checkpoint, backend=backend, tiling=False, allow_failed_check=True, **option)
        except llava_trt.UserError as error:
            if expected is None:
                raise
            yield row | {"unavailable": str(error)}
            continue
        with model:
            stages = model.pipeline
            if pixels is None:
                pixels = stages.preprocess(stages.image(ImageFile(tiny.picture(size=(640, 480))))).values
            features, times = stages.vision(pixels), []
            for _ in range(repeats):
                started = time.perf_counter()
                stages.vision(pixels)
                times.append(time.perf_counter() - started)
        expected = features if expected is None else expected
        error = tensor_error(expected, features)
        yield row | {"error": error.relative, "worst_row": error.worst_row_error, "ms": 1000 * statistics.median(times)}


def random_checkpoints(scratch: Path, size: str) -> Iterator[tuple[str, Path]]:
    """Each tower, under a tiny language model."""
    for name, kind in KINDS.items():
        try:
            saved = tiny_original.whole(scratch / kind, tower=kind, sizes=SIZES[size], max_position_embeddings=1024)
        except ModuleNotFoundError as error:
            note(f"Leaving out {name}, which needs {error.name}. Run: pip install '.[open-clip]'")
            continue
        yield name, saved.folder


def show(rows: list[dict[str, Any]]) -> None:
    measured = [row for row in rows if "ms" in row]
    baseline = {row["tower"]: row["ms"] for row in reversed(measured)}
    lines = [
        (
            *(row[key] for key in ("tower", "backend", "precision")),
            *(f"{row[key]:.1e}" for key in ("error", "worst_row")),
            f"{row['ms']:.1f}",
            f"{baseline[row['tower']] / row['ms']:.2f}x",
        )
        for row in measured
    ]
    say_table(("tower", "back end", "precision", "relative error", "worst row", "ms per tile", "speed"), lines)
    for reason in dict.fromkeys(row["unavailable"] for row in rows if "unavailable" in row):
        print(f"Not measured: {reason}")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="*", help="hub ids or folders, in place of the random towers")
    parser.add_argument("--size", choices=SIZES, help="base is ViT-B/16 at 224 (default), large ViT-L/14 at 336")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if options.repeats < 1 or (options.size and options.checkpoints):
        parser.error("--repeats must be at least 1, and --size applies to the random towers only.")
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, LLAVA_TRT_CACHE=scratch):
        named = [(name, name) for name in options.checkpoints]
        towers = named or random_checkpoints(Path(scratch), options.size or "base")
        try:
            rows = [row for name, checkpoint in towers for row in measure(name, checkpoint, options.repeats)]
        except llava_trt.UserError as error:
            note(f"error: {error}")
            return 2
    if options.json:
        print(json.dumps({"rows": rows}))
    else:
        show(rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
