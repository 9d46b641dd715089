"""Functions of vectors of floats, to about float32's precision."""

import math
from collections.abc import Callable, Sequence

from llava_trt.checkpoint.description import QUICK_GELU_SLOPE
from llava_trt.kernels.code import F32, I32, WIDTH, Value

# Adding this leaves a float's nearest integer in its low bits. Unlike a conversion, that is defined for NaN too.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# Abramowitz and Stegun's 7.1.26.
_ERFC_SLOPE, _ERFC_TERMS = 0.3275911, (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def nearest_integers(x: Value) -> Value:
    return (x + _ROUNDER).view(I32) - _ROUNDER_BITS


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    total = x.times_plus(terms[-1], terms[-2])
    for term in terms[-3::-1]:
        total = total.times_plus(x, term)
    return total


def exp(x: Value) -> Value:
    """It stays far from denormal numbers, which are slow."""
    powers = x.at_least(-60).at_most(60) * math.log2(math.e)
    shifted = powers + _ROUNDER
    rest = _polynomial(powers - (shifted - _ROUNDER), [math.log(2) ** n / math.factorial(n) for n in range(7)])
    return rest * ((shifted.view(I32) + 127) << 23).view(F32)


def _times_sigmoid(x: Value, minus_logit: Value) -> Value:
    return x / (exp(minus_logit) + 1)


def _gelu(x: Value) -> Value:
    t = x.code.constant(1.0) / x.code.intrinsic("fabs", x).times_plus(_ERFC_SLOPE / math.sqrt(2), 1)
    tail = x * 0.5 * _polynomial(t, _ERFC_TERMS) * exp(x * x * -0.5)
    return tail.where(x < 0, x - tail)


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": lambda x: _times_sigmoid(x, x * -1),
    "quick_gelu": lambda x: _times_sigmoid(x, x * -QUICK_GELU_SLOPE),
    "gelu_tanh": lambda x: _times_sigmoid(x, x * (x * x).times_plus(0.044715, 1) * -math.sqrt(8 / math.pi)),
    "gelu": _gelu,
    "relu": lambda x: x.at_least(0),
}


def hadamard(vectors: list[Value]) -> list[Value]:
    """Of the vectors laid end to end, without the division by the root of their length."""
    if (half := len(vectors) // 2) >= 1:
        pairs = list(zip(hadamard(vectors[:half]), hadamard(vectors[half:]), strict=True))
        return [a + b for a, b in pairs] + [a - b for a, b in pairs]
    [x] = vectors
    for distance in (1, 2, 4, 8):
        signs = x.code.constant([-1.0 if lane & distance else 1.0 for lane in range(WIDTH)])
        x = x.times_plus(signs, x.pick([lane ^ distance for lane in range(WIDTH)]))
    return [x]
