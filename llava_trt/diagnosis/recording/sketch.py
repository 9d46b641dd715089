"""A tensor's fingerprint: a few signed sums, which differ by about as much as the tensors do.

A hash would not do, as two correct programs round differently.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from llava_trt.dtypes import Array
from llava_trt.numerics.metrics import tensor_error

SUMS = 16
# Pixel values that differ by less than this were only normalised in another order.
PIXEL_TOLERANCE = 1e-5
_PERIOD = SUMS * 4099  # A prime, so that the signs do not line up with a tensor's rows.


def sketch(values: Array) -> list[float]:
    flat, sums = values.reshape(-1), np.zeros(SUMS)
    for number, start in enumerate(range(0, len(flat), _PERIOD)):
        block = np.zeros(_PERIOD)
        block[: len(flat) - start] = flat[start : start + _PERIOD]
        sums += (block * np.roll(_signs(), 17 * number)).reshape(-1, SUMS).sum(axis=0)
    return sums.tolist()


def sketch_error(reference: Sequence[float], candidate: Sequence[float]) -> float:
    """An estimate of the tensors' relative error."""
    if len(reference) != len(candidate):
        return float("inf")
    return tensor_error(np.array(reference), np.array(candidate)).relative if reference else 0.0


@cache
def _signs() -> Array:
    # NumPy promises that this legacy generator never changes, and traces travel between machines.
    return np.random.RandomState(0).randint(0, 2, _PERIOD) * 2.0 - 1
