"""A part's integer weights on disk and in memory. The layout is the same for every CPU."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from llava_trt.checkpoint.weights import EMBEDDINGS, Weights
from llava_trt.dtypes import Array, cast_checked
from llava_trt.graphs.files import Part, index_path
from llava_trt.graphs.quantize import Quantized, Scheme, pack, quantize, scheme_for, unpack
from llava_trt.graphs.weight_plan import PlannedWeights, modules_of, product_of
from llava_trt.options import Frozen
from llava_trt.progress import progress

PANEL, STRAND = 64, 16
"""Codes lie as [strand, step, output, 4 bytes]: a step holds the next 32 bits of each of a strand's outputs.

A panel's strands are read side by side, since memory delivers several streams faster than one.
"""
PATCHES, POSITIONS = "tower.patch_embedding", "tower.position_embedding.weight"
_SPARE_BYTES = 2048


class _Tensor(Frozen):
    dtype: Literal["uint8", "float16", "float32"]
    shape: tuple[int, ...]
    offset: int


class _Format(Frozen):
    bits: Literal[4, 8, 16]
    block: Literal[16, 32, 64, 128]
    rotated: bool


class _Index(Frozen):
    products: dict[str, _Format]
    tensors: dict[str, _Tensor]


def aligned_zeros(shape: tuple[int, ...], dtype: type = np.float32) -> Array:
    """On a cache line, and followed by spare memory: kernels read whole blocks, and ignore what is past a row."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _SPARE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _in_panels(values: Array, size: int = PANEL) -> Array:
    """[outputs, n, ...] -> [outputs / size, n, size, ...], filled up to whole panels."""
    padded = np.pad(values, [(0, -len(values) % PANEL)] + [(0, 0)] * (values.ndim - 1))
    return padded.reshape(-1, size, *values.shape[1:]).swapaxes(1, 2)


def write_weights(weights: Weights, folder: Path, part: Part, kind: str | PlannedWeights) -> None:
    """Matrices are rounded, and the rest stays float32."""
    index, own = _Index(products={}, tensors={}), "tower" if part == "vision" else "decoder"
    names = [name for name in weights if name.startswith(own) and name != EMBEDDINGS]
    with (folder / f"{part}.weights").open("wb") as file, progress(f"Rounding the {own}", len(names)) as advance:

        def add(name: str, values: Array) -> None:
            place = {"dtype": values.dtype.name, "shape": values.shape, "offset": file.tell()}
            index.tensors[name] = _Tensor.model_validate(place)
            file.write(np.ascontiguousarray(values).data)

        for name in names:
            if len(weights.shapes[name]) < 2 or name == POSITIONS:
                add(name, cast_checked(weights[name], "float32", f"the weight {name}", ""))
            elif (product := product_of(name)) not in index.products:
                scheme, tensors = _rounded(weights, product, "int16" if product == PATCHES else kind)
                index.products[product] = _Format.model_validate(
                    {key: vars(scheme)[key] for key in _Format.model_fields}
                )
                for role, values in tensors.items():
                    add(f"{product}.{role}", values)
            advance(1)
    index_path(folder, part).write_text(index.model_dump_json(), encoding="utf-8")


def _rounded(weights: Weights, product: str, kind: str | PlannedWeights) -> tuple[Scheme, dict[str, Array]]:
    if isinstance(kind, PlannedWeights):  # Its scales were chosen among float16's values.
        (scheme, quantized), scale_dtype = kind.load(product), "float16"
    else:
        matrix = np.concatenate([weights[f"{module}.weight"] for module in modules_of(product)])
        matrix = matrix.reshape(len(matrix), -1)
        scheme, scale_dtype = scheme_for(product, matrix.shape[1], kind), "float32"
        quantized = quantize(matrix, scheme)
    scales = quantized.scales[:, :1] if scheme.by_row else quantized.scales
    tensors = {
        "codes": _code_panels(quantized, scheme.bits),
        "scales": cast_checked(scales, scale_dtype, f"the weight {product}", ""),
    }
    if scheme.bits == 4:
        tensors["zeros"] = pack(quantized.zeros, 4)
    return scheme, tensors if scheme.gains is None else tensors | {"gains": scheme.gains}


def _code_panels(quantized: Quantized, bits: int) -> Array:
    codes = quantized.codes.reshape(len(quantized.codes), -1)
    if bits == 4:  # Four codes in the bytes' low halves, and the next four in their high halves.
        codes = pack(codes.reshape(len(codes), -1, 2, 4).swapaxes(2, 3), 4).reshape(len(codes), -1)
    return np.ascontiguousarray(_in_panels(np.ascontiguousarray(codes).view(np.uint32), STRAND)).view(np.uint8)


@dataclass(frozen=True)
class Matrix:
    bits: int
    block: int
    rotated: bool
    width: int
    arrays: dict[str, Array]
    """Under the names of the kernels' arguments."""


class StoredWeights:
    """Kernels trust the sizes that they are given, so each tensor has to have the size that the model implies."""

    def __init__(self, index: Path) -> None:
        self._index = _Index.model_validate_json(index.read_bytes())
        self._path = index.with_name(f"{index.name.partition('.')[0]}.weights")
        codes = [tensor for name, tensor in self._index.tensors.items() if name.endswith(".codes")]
        # One allocation, for which NumPy asks for huge pages. What the scales do not need is never touched.
        self._free = aligned_zeros((sum(math.prod(tensor.shape) for tensor in codes) * 13 // 8,), np.uint8)

    def __contains__(self, name: str) -> bool:
        return name in self._index.tensors

    def floats(self, name: str, *shape: int) -> Array:
        (values := aligned_zeros(shape))[...] = self._read(name).reshape(shape)
        return values

    def matrix(self, product: str, outputs: int, width: int) -> Matrix:
        stored = self._index.products[product]
        panels, blocks = -(-outputs // PANEL), -(-width // stored.block)
        codes, size = self._index.tensors[f"{product}.codes"], panels * PANEL * blocks * stored.block * stored.bits // 8
        arrays = {"codes": self._take((min(size, math.prod(codes.shape)),), np.uint8)}
        with self._path.open("rb") as file:
            file.seek(codes.offset)
            if not file.readinto(arrays["codes"].data) == size == math.prod(codes.shape):
                raise ValueError(f"{product} has the wrong size")
        by_block = {"scales": np.broadcast_to(self._read(f"{product}.scales").astype(np.float32), (outputs, blocks))}
        if stored.bits == 4:
            by_block["zeros"] = unpack(self._read(f"{product}.zeros"), 4)[:, :blocks]
        for role, values in by_block.items():
            arrays[role] = self._take((panels, blocks, PANEL), values.dtype.type)
            arrays[role][...] = _in_panels(values.reshape(outputs, blocks))
        arrays["gains"], arrays["bias"] = aligned_zeros((width,)), aligned_zeros((panels * PANEL,))
        arrays["gains"][:] = self._read(f"{product}.gains") if f"{product}.gains" in self else 1
        if (biases := [f"{module}.bias" for module in modules_of(product)])[0] in self:
            arrays["bias"][:outputs] = np.concatenate(list(map(self._read, biases)))
        return Matrix(stored.bits, stored.block, stored.rotated, width, arrays)

    def _take(self, shape: tuple[int, ...], dtype: type) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype).reshape(shape)

    def _read(self, name: str) -> Array:
        tensor = self._index.tensors[name]
        return np.fromfile(self._path, tensor.dtype, math.prod(tensor.shape), offset=tensor.offset).reshape(
            tensor.shape
        )
