"""The decoder and the tower of a quantised engine, which run on our own kernels."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llava_trt.backends.base import Engine
from llava_trt.backends.onnx.runner import untouched_zeros
from llava_trt.backends.onnx.session import Cores, Session
from llava_trt.checkpoint.description import Tower
from llava_trt.dtypes import Array
from llava_trt.graphs.files import index_path
from llava_trt.kernels import targets
from llava_trt.kernels.code import WIDTH
from llava_trt.kernels.decoder import MAX_ROWS, IntegerDecoder
from llava_trt.kernels.layers import cache_shapes
from llava_trt.kernels.tower import IntegerTower
from llava_trt.kernels.weights import StoredWeights
from llava_trt.language.runner import SavedRows


class IntegerRunner(Session):
    runtime = "A kernel"
    max_chunk = MAX_ROWS
    has_taps = True

    def __init__(self, engine: Engine, cores: Cores, on_close: Callable[[], None]) -> None:
        super().__init__(index_path(engine.folder, "decoder"), cores)
        self.limits, self._decoder, self._on_close = engine.limits, engine.description.decoder, on_close
        decoder, limits = self._decoder, self.limits
        shapes = cache_shapes(limits.max_batch_size, decoder.kv_heads, decoder.head_dim, limits.max_seq_len)
        self._keys, self._values = (untouched_zeros((decoder.layers, *shape)) for shape in shapes)

    def prefill(
        self, slot: int, start: int, embeds: Array, rows: Sequence[int], taps: bool = False
    ) -> tuple[Array, Array | None]:
        with self._running() as decoder:
            result: tuple[Array, Array | None] = decoder.prefill(slot, start, embeds, list(rows), taps)
            return result

    def decode(self, positions: Sequence[int], embeds: Array) -> Array:
        with self._running() as decoder:
            parts = [slice(first, first + MAX_ROWS) for first in range(0, len(embeds), MAX_ROWS)]
            return np.concatenate([decoder.decode(part.start, positions[part], embeds[part]) for part in parts])

    def move(self, source: int, target: int, length: int) -> None:
        groups = -(-length // WIDTH)
        for keys, values in zip(self._keys, self._values, strict=True):
            keys[target, :, :groups] = keys[source, :, :groups]
            values[target, :, :, :length] = values[source, :, :, :length]

    def clear(self, slot: int) -> None:
        """Nothing past a sequence's length counts. But a step that Ctrl-C broke off must not write any later."""
        if self._loaded:
            self._loaded.finish()

    def save(self, slot: int, start: int, stop: int) -> SavedRows:
        groups, lanes = np.divmod(np.arange(start, stop), WIDTH)
        values = np.moveaxis(self._values[:, slot, :, :, start:stop], 3, 0)
        keys = self._keys[:, slot][:, :, groups, :, lanes]  # [positions, layers, heads, head_dim]
        return np.concatenate([keys, values.reshape(*keys.shape[:3], -1)], -1)

    def restore(self, slot: int, start: int, saved: Any, skip: int, count: int) -> None:
        groups, lanes = np.divmod(np.arange(start, start + count), WIDTH)
        keys, values = np.split(saved[skip : skip + count], [self._decoder.head_dim], -1)
        self._keys[:, slot][:, :, groups, :, lanes] = keys
        self._values[:, slot, :, :, start : start + count] = np.moveaxis(
            values.reshape(*keys.shape[:3], -1, WIDTH), 0, 3
        )

    def close(self) -> None:
        super().close()
        self._keys = self._values = np.empty(0)
        self._on_close()

    def _open(self, path: Path, threads: int) -> IntegerDecoder:
        return IntegerDecoder(self._decoder, StoredWeights(path), self._keys, self._values, targets.host(), threads)


class IntegerTowerSession(Session):
    """It has the inputs and outputs of the tower's graphs."""

    runtime = "A kernel"

    def __init__(self, folder: Path, tower: Tower, cores: Cores) -> None:
        super().__init__(index_path(folder, "vision"), cores)
        self._tower = tower

    def run(self, output: str, inputs: dict[str, Any]) -> Any:
        [pixels] = inputs["pixel_values"]
        with self._running() as tower:
            if pixels.shape != (expected := (3, self._tower.image_size, self._tower.image_size)):
                raise ValueError(f"a tile has shape {list(pixels.shape)}, not {list(expected)}")
            if output == "features":
                return tower.features(pixels)[None]
            return np.stack(list(tower.states(pixels, set(range(self._tower.layers + 1))).values()))[:, None]

    def _open(self, path: Path, threads: int) -> IntegerTower:
        return IntegerTower(self._tower, StoredWeights(path), targets.host(), threads)
