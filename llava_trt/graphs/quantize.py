"""Rounds weights to integers, with a scale for each block of a row."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from llava_trt.dtypes import Array

# Four bits gain from giving up a block's extremes for finer steps. Each block keeps the best of these ranges.
_INT4_RANGES = (1.0, 0.95, 0.9)
LARGEST_CODE = {8: 127, 16: 4095}
"""Of weights and inputs alike. A block of 128 products has to add up within 32 bits."""
_WEIGHTS_AT_ONCE = 2**17  # Few enough to stay in a core's cache.


@dataclass(frozen=True)
class Scheme:
    bits: int
    block: int
    rotated: bool
    """Inputs and weights are both rotated, block by block, which leaves their product unchanged.

    Inputs are rounded too, and otherwise one outlier would cost its whole block its precision.
    """
    gains: Array | None = field(default=None, compare=False)
    """What each input is multiplied by first. Only calibration finds these."""
    by_row: bool = False
    """All of a row's blocks share one scale."""

    @property
    def limits_pairs(self) -> bool:
        """Whether the sum of two neighbouring inputs has to fit a code too.

        Without VNNI, x86 adds their products in 16 bits. Every CPU rounds so, so that an engine answers alike on all.
        """
        return self.bits == 8

    @functools.cached_property
    def rotation(self) -> Array:
        """A Hadamard matrix, which spreads any one value evenly over its block and is its own inverse."""
        if not self.rotated:
            return np.eye(self.block, dtype=np.float32)
        signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (self.block.bit_length() - 1))
        return np.asarray(signs / np.sqrt(self.block), np.float32)

    def rotate(self, values: Array) -> Array:
        return (values.reshape(-1, self.block) @ self.rotation).reshape(values.shape) if self.rotated else values


def scheme_for(name: str, inputs: int, kind: str) -> Scheme:
    """For the layer called `name` in a model quantised to `kind`."""
    # Attention is a small share of the weights and would be the largest share of int4's error.
    if kind == "int4" and "self_attn" not in name:
        return Scheme(4, 32, rotated=False)
    block = max(math.gcd(inputs, 128), 32)  # Each block costs a rescaling, so larger ones are faster.
    return Scheme(16 if kind == "int16" else 8, block, rotated=True, by_row=kind == "int8-per-channel")


@dataclass(frozen=True)
class Quantized:
    codes: Array  # [outputs, blocks, block] uint8, or int16 for 16 bits
    scales: Array  # [outputs, blocks] float32
    zeros: Array  # [outputs, blocks] uint8, the code that means 0


def quantize(weight: Array, scheme: Scheme) -> Quantized:
    """`weight` is [outputs, inputs]. A block that is not finite gets a scale that is not."""
    shape = (len(weight), -(-weight.shape[1] // scheme.block))
    codes = np.empty((*shape, scheme.block), np.int16 if scheme.bits == 16 else np.uint8)
    result = Quantized(codes, np.empty(shape, np.float32), np.empty(shape, np.uint8))
    step = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), step):
        rows = weight[start : start + step].astype(np.float32)
        if spare := -weight.shape[1] % scheme.block:
            rows = np.pad(rows, ((0, 0), (0, spare)))
        with np.errstate(invalid="ignore"):
            blocks = scheme.rotate(rows).reshape(len(rows), -1, scheme.block)
            parts = _round_int4(blocks.reshape(-1, scheme.block)) if scheme.bits == 4 else _round_evenly(blocks, scheme)
            for whole, part in zip((result.codes, result.scales, result.zeros), parts, strict=True):
                whole[start : start + step].reshape(part.shape)[...] = part
    return result


def _round_evenly(blocks: Array, scheme: Scheme) -> tuple[Array, Array, Array]:
    scales = np.abs(blocks).max(2) / np.float32(LARGEST_CODE[scheme.bits])
    if scheme.by_row:
        scales[:] = scales.max(1, keepdims=True)
    blocks /= _nonzero(scales)[..., None]
    np.rint(blocks, out=blocks)
    blocks += (zero := 128 if scheme.bits == 8 else 0)
    return blocks, scales, np.full(scales.shape, zero)


def _round_int4(blocks: Array) -> tuple[Array, Array, Array]:
    blocks = np.ascontiguousarray(blocks.T)  # NumPy sums over a short axis quickly only if it is the outer one.
    low, high = np.minimum(blocks.min(0), 0), np.maximum(blocks.max(0), 0)
    full_steps = _nonzero((high - low) / np.float32(15))
    zeros = np.rint(-low / full_steps)

    def levels(share: Array | float) -> Array:
        return np.asarray(np.clip(np.rint(blocks / (full_steps * share)), -zeros, 15 - zeros))

    def fit(rounded: Array) -> tuple[Array, Array]:
        """The least-squares scales, and how much of each block they explain."""
        overlap = (rounded * blocks).sum(0)
        scales = overlap / _nonzero((rounded * rounded).sum(0))
        return scales, scales * overlap

    best = np.argmax([fit(levels(share))[1] for share in _INT4_RANGES], axis=0)
    rounded = levels(np.array(_INT4_RANGES, np.float32)[best])
    return (rounded + zeros).T, fit(rounded)[0], zeros


def _nonzero(values: Array) -> Array:
    return np.where(values == 0, np.float32(1), values)


def pack(codes: Array, bits: int) -> Array:
    """Two 4-bit codes to a byte along the last axis, the first in the low half."""
    if bits == 8:
        return codes
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return even[..., ::2] | (even[..., 1::2] << 4)


def unpack(packed: Array, bits: int) -> Array:
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


def round_trip(weight: Array, scheme: Scheme) -> Array:
    """The float32 weight that a quantised engine multiplies by, in effect."""
    quantized = quantize(weight, scheme)
    blocks = (quantized.codes.astype(np.float32) - quantized.zeros[..., None]) * quantized.scales[..., None]
    return scheme.rotate(blocks).reshape(len(weight), -1)[:, : weight.shape[1]]
