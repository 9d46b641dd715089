"""How large an engine will be, known before it is built."""

import math

from llava_trt.backends.base import BuildSettings
from llava_trt.checkpoint.weights import EMBEDDINGS, Weights

# A quantised block also holds a scale, and int4 keeps attention in int8.
_BYTES_PER_WEIGHT = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int16": 2.125,
    "int8": 1.125,
    "int8-per-channel": 1.01,
    "fp8": 1,
    "int4": 0.8,
}
_COPIES = 4


def writing_bytes(weights: Weights) -> int:
    """The memory that writing graphs takes. It holds one tensor at a time, in a few float32 copies at most."""
    return _COPIES * 4 * max(map(math.prod, weights.shapes.values()))


def weight_bytes(weights: Weights, settings: BuildSettings) -> int:
    def stored_as(name: str) -> str:
        if name == EMBEDDINGS:
            return "float32"
        if name.startswith("decoder."):
            return settings.weights or settings.dtype
        return (name.startswith("tower.") and settings.vision_weights) or settings.vision_dtype

    return int(sum(math.prod(shape) * _BYTES_PER_WEIGHT[stored_as(name)] for name, shape in weights.shapes.items()))
