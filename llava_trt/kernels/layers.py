"""A transformer's layers as phases of a program, with the memory that they share."""

from typing import Any

import numpy as np

from llava_trt.dtypes import Array
from llava_trt.kernels import attention, products, rounding
from llava_trt.kernels.code import WIDTH
from llava_trt.kernels.program import Program
from llava_trt.kernels.targets import Target
from llava_trt.kernels.weights import PANEL, Matrix, StoredWeights, aligned_zeros

_ROWS, _SPAN, _SPANS = 1, 2, 3  # Among the program's counts.
_QUERIES_IN_A_TASK = 24
_ROWS_IN_A_TASK = 256
_LARGEST_BLOCK, _SMALLEST_BLOCK = 128, 16


def cache_shapes(sequences: int, kv_heads: int, head_dim: int, positions: int) -> tuple[tuple[int, ...], ...]:
    """One layer's keys and values."""
    groups, stripes = -(-positions // WIDTH), -(-head_dim // WIDTH)
    return (sequences, kv_heads, groups, head_dim, WIDTH), (sequences, kv_heads, stripes, groups * WIDTH, WIDTH)


class LayerSteps:
    """For up to `max_rows` tokens at a time, and inputs up to `widest`."""

    def __init__(self, weights: StoredWeights, target: Target, threads: int, max_rows: int, widest: int) -> None:
        self.weights, self.program, self._max_rows = weights, Program(target, threads), max_rows
        self._counts = {"rows": self.program.counts[_ROWS:], "span": self.program.counts[_SPAN:]}
        self.positions, self.slots = np.zeros((2, max_rows), np.int64)
        size = max_rows * (widest + _LARGEST_BLOCK)
        self._rounded = {
            "inputs": aligned_zeros((size,), np.int16),
            "input_scales": aligned_zeros((size // _SMALLEST_BLOCK,)),
            "input_totals": aligned_zeros((size // _SMALLEST_BLOCK,), np.int32),
        }

    def buffer(self, width: int) -> Array:
        """A product writes whole panels."""
        return aligned_zeros((self._max_rows, -(-width // PANEL) * PANEL + WIDTH))[:, :width]

    def set_rows(self, rows: int, group: int = 1, one_sequence: bool = True) -> None:
        """`group` heads share a key head."""
        span = max(_QUERIES_IN_A_TASK // group, 1) if one_sequence else 1
        self.program.counts[_ROWS:] = rows, span, -(-rows // span)

    def norm(self, kind: str, module: str, width: int, eps: float) -> dict[str, Any]:
        """Keywords for `linear`."""
        roles = ("weight", "bias") if kind == "layer_norm" else ("weight",)
        vectors = {f"norm_{role}": self.weights.floats(f"{module}.{role}", width) for role in roles}
        return {"source": kind, "eps": float(eps), **vectors}

    def linear(
        self,
        product: str,
        x: Array,
        y: Array,
        adds: bool = False,
        source: str = "plain",
        gated: bool = False,
        **norm: Any,
    ) -> None:
        """y = or += product(source(x)). A `gated` x has the gate in its first half."""
        matrix: Matrix = self.weights.matrix(product, y.shape[1], x.shape[1] // (1 + gated))
        shared: dict[str, Any] = self._counts | self._rounded | matrix.arrays
        prepare = (rounding.round_inputs, source, gated, matrix.bits, matrix.block, matrix.rotated)
        self.program.add(prepare, 1, _ROWS, x=x, stride=_stride(x), width=matrix.width, **shared, **norm)
        (panels, blocks, _), parts = matrix.arrays["scales"].shape, max(self._max_rows // _ROWS_IN_A_TASK, 1)
        self.program.add(
            (products.multiply, matrix.bits, matrix.block),
            panels * parts,
            scratch=(self._max_rows // parts + 1) * PANEL,
            **{"panels": panels, "parts": parts, "blocks": blocks},
            **{"y": y, "stride": _stride(y), "adds": adds, **shared},
        )

    def attention(
        self, qkv: Array, y: Array, keys: Array, values: Array, window: int | None = None, **rotation: Array
    ) -> None:
        """With `cos` and `sin`, it is causal."""
        (_, kv_heads, _, head_dim, _), capacity = keys.shape, values.shape[3]
        heads, causal = y.shape[1] // head_dim, bool(rotation)
        shared: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "capacity": capacity}
        shared |= {"qkv": qkv, "stride": _stride(qkv), "keys": keys, "values": values, **rotation}
        shared |= {"positions": self.positions, "slots": self.slots, **self._counts}
        self.program.add((attention.append, causal), 1, _ROWS, **shared)
        scratch = max(_QUERIES_IN_A_TASK, heads // kv_heads) * (capacity + head_dim + 4 * WIDTH)
        more = {"y": y, "y_stride": _stride(y), "window": window or capacity}
        self.program.add((attention.attend, causal), kv_heads, _SPANS, scratch, **shared, **more)


def _stride(rows: Array) -> int:
    return rows.strides[0] // rows.itemsize
