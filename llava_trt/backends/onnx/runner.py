"""The fused decoder, with its KV cache bound in place."""

import contextlib
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llava_trt.backends.base import Engine
from llava_trt.backends.onnx.session import Cores, Session
from llava_trt.dtypes import Array
from llava_trt.graphs.files import graph_path
from llava_trt.language.runner import SavedRows
from llava_trt.memory import available_memory

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13 on.


def untouched_zeros(shape: tuple[int, ...]) -> Array:
    """float32 zeros that take memory page by page, as they are written.

    NumPy would ask for huge pages, so that one token in each head's cache would commit all of it.
    """
    size = 4 * math.prod(shape)
    if sys.platform != "linux":
        return np.zeros(shape, np.float32)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.float32).reshape(shape)


class _Binding:
    """A graph's arguments. Binding an input takes longer than overwriting the last one, if that has its shape."""

    def __init__(self, session: Session) -> None:
        self.io = session.binding()
        self._inputs: dict[str, Array] = {}

    def give(self, name: str, values: Array) -> None:
        held = self._inputs.pop(name, None)  # Until it is bound, so that Ctrl-C cannot leave the two apart.
        if held is None or held.shape != values.shape:
            _bind(self.io.bind_input, name, held := values.copy())
        else:
            held[...] = values
        self._inputs[name] = held


class OnnxRunner:
    max_chunk = 256
    has_taps = True

    def __init__(self, engine: Engine, cores: Cores, on_close: Callable[[], None], weight_bytes: int = 0) -> None:
        decoder = engine.description.decoder
        self.limits = engine.limits
        self._on_close = on_close
        self._weight_bytes = weight_bytes
        self._sessions = {
            taps: Session(graph_path(engine.folder, "decoder", "fused", taps), cores) for taps in (False, True)
        }
        # [keys and values of each layer, slots, kv heads, positions, head_dim]
        self._cache = untouched_zeros(
            (
                2 * decoder.layers,
                self.limits.max_batch_size,
                decoder.kv_heads,
                self.limits.max_seq_len,
                decoder.head_dim,
            )
        )
        self._bindings: dict[tuple[bool, int, int], _Binding] = {}

    def prefill(
        self, slot: int, start: int, embeds: Array, rows: Sequence[int], taps: bool = False
    ) -> tuple[Array, Array | None]:
        logits, tapped = self._run(slot, embeds[None], [start + len(embeds) - 1], rows or [0], taps)
        return logits[: len(rows)], None if tapped is None else tapped[:, : len(rows)]

    def decode(self, positions: Sequence[int], embeds: Array) -> Array:
        return self._run(0, embeds[:, None], positions, range(len(embeds)), taps=False)[0]

    def move(self, source: int, target: int, length: int) -> None:
        for layer in self._cache:  # As one assignment, NumPy would suspect an overlap and copy twice.
            layer[target, :, :length] = layer[source, :, :length]

    def clear(self, slot: int) -> None:
        """This graph never reads past a sequence's length, so stale rows are harmless."""

    def save(self, slot: int, start: int, stop: int) -> SavedRows:
        return self._cache[:, slot, :, start:stop].copy()

    def restore(self, slot: int, start: int, saved: Any, skip: int, count: int) -> None:
        self._cache[:, slot, :, start : start + count] = saved[:, :, skip : skip + count]

    def close(self) -> None:
        self._bindings.clear()
        self._cache = np.empty(0)
        for session in self._sessions.values():
            session.close()
        self._on_close()

    def _run(
        self, slot: int, embeds: Array, last_positions: Sequence[int], rows: Sequence[int], taps: bool
    ) -> tuple[Array, Array | None]:
        self._make_room(taps)
        binding = self._binding(taps, slot, len(embeds))
        inputs = {
            "inputs_embeds": np.asarray(embeds, np.float32),
            "last_positions": np.array(last_positions, np.int32),
            "total_length": np.array(max(last_positions) + 1, np.int32),
            "logit_rows": np.array(rows, np.int32),
        }
        outputs = {"logits": np.empty((len(rows), self.limits.vocab_size), np.float32)}
        if taps:
            outputs["taps"] = np.empty((len(self._cache) // 2, len(rows), self.limits.hidden_size), np.float32)
        for name, values in inputs.items():
            binding.give(name, values)
        for name, values in outputs.items():
            _bind(binding.io.bind_output, name, values)
        self._sessions[taps].run_bound(binding.io)
        return outputs["logits"], outputs.get("taps")

    def _make_room(self, taps: bool) -> None:
        """Each graph holds its own copy of the weights, so a large model's two take turns."""
        wanted, other = self._sessions[taps], self._sessions[not taps]
        if other.is_loaded and not wanted.is_loaded and available_memory() < 2 * self._weight_bytes:
            self._bindings.clear()
            other.unload()

    def _binding(self, taps: bool, slot: int, count: int) -> _Binding:
        """Binding every layer's cache takes longer than a small model's step, so it is done once per block of slots."""
        key = (taps, slot, count)
        if key not in self._bindings:
            binding = _Binding(self._sessions[taps])
            for index, cache in enumerate(self._cache[:, slot : slot + count]):
                name = f"{('key', 'value')[index % 2]}.{index // 2}"
                _bind(binding.io.bind_input, f"past_{name}", cache)
                _bind(binding.io.bind_output, f"present_{name}", cache)
            self._bindings[key] = binding
        return self._bindings[key]


def _bind(bind: Callable[..., None], name: str, values: Array) -> None:
    bind(name, "cpu", 0, values.dtype.type, values.shape, values.ctypes.data)
