"""Weight quantisation, in the layouts of ONNX Runtime's products."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from llava_trt.dtypes import Array

# Four bits gain from giving up a block's extremes for finer steps. Each block keeps the best of these ranges.
_INT4_RANGES = (1.0, 0.95, 0.9)
LEVELLING_EPSILON = 1e-12
_WEIGHTS_AT_ONCE = 2**17  # Few enough to stay in a core's cache.


@dataclass(frozen=True)
class Scheme:
    bits: int
    block: int
    rotated: bool
    """Inputs and weights are both rotated, block by block, which leaves their product unchanged.

    The runtime rounds inputs to int8 too, and otherwise one outlier would cost its whole block its precision.
    """
    gains: Array | None = field(default=None, compare=False)
    """What each input is multiplied by first. Only calibration finds these."""
    by_row: bool = False
    """One scale for each row of weights and one for each token's inputs: coarser, and faster on many tokens."""
    by_tile: bool = False
    """All of a tile's inputs share a scale, and the codes are signed: faster still."""
    levelled: bool = False
    """Each token's inputs are first brought to the same norm, so that a few large tokens do not set that scale."""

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
    if kind == "int8-per-channel":
        block = math.gcd(inputs, 64)
        return Scheme(8, block, rotated=block > 1, by_row=True)
    # Attention is a small share of the weights and would be the largest share of int4's error.
    if kind == "int4" and "self_attn" not in name:
        return Scheme(4, 32, rotated=False)
    block = 32 if inputs % 64 else 64  # The larger decodes about a quarter faster.
    # A rotation is three operators. What attention puts out has too few outliers to be worth them.
    plain = "lm_head" in name or (kind == "int8" and "o_proj" in name)
    return Scheme(8, block, rotated=inputs % block == 0 and not plain)


def tower_scheme(outputs: int, inputs: int) -> Scheme:
    """The layer that narrows is the MLP's second, whose inputs differ most from token to token."""
    block = math.gcd(inputs, 32)
    return Scheme(8, block, rotated=block > 1, by_row=True, by_tile=True, levelled=outputs < inputs)


@dataclass(frozen=True)
class Quantized:
    codes: Array  # [outputs, blocks, block] uint8
    scales: Array  # [outputs, blocks] float32
    zeros: Array  # [outputs, blocks] uint8, the code that means 0


def quantize(weight: Array, scheme: Scheme) -> Quantized:
    """`weight` is [outputs, inputs]. A block that is not finite gets a scale that is not."""
    shape = (len(weight), -(-weight.shape[1] // scheme.block))
    result = Quantized(
        np.empty((*shape, scheme.block), np.uint8), np.empty(shape, np.float32), np.empty(shape, np.uint8)
    )
    step, rounded = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1), _round_int8 if scheme.bits == 8 else _round_int4
    for start in range(0, len(weight), step):
        rows = weight[start : start + step].astype(np.float32)
        if spare := -weight.shape[1] % scheme.block:
            rows = np.pad(rows, ((0, 0), (0, spare)))
        with np.errstate(invalid="ignore"):
            rows = scheme.rotate(rows)
            parts = _round_rows(rows, scheme) if scheme.by_row else rounded(rows.reshape(-1, scheme.block))
            for whole, part in zip((result.codes, result.scales, result.zeros), parts, strict=True):
                whole[start : start + step].reshape(part.shape)[...] = part
    return result


def _round_int8(blocks: Array) -> tuple[Array, Array, Array]:
    scales = np.abs(blocks).max(1) / np.float32(127)
    blocks /= _nonzero(scales)[:, None]
    np.rint(blocks, out=blocks)
    blocks += 128
    return blocks, scales, np.full(len(scales), 128)


def _round_rows(rows: Array, scheme: Scheme) -> tuple[Array, Array, Array]:
    largest, blocks = np.abs(rows).max(1), rows.shape[1] // scheme.block
    if scheme.by_tile:
        # Without VNNI, x86 adds the products of two neighbouring signed codes in 16 bits, which saturates past 128.
        largest = np.maximum(largest, np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(1))
    scales = largest / np.float32(127)
    return np.rint(rows / _nonzero(scales)[:, None]) + 128, scales.repeat(blocks), np.full(len(rows) * blocks, 128)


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
