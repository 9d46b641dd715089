"""Reads and writes the tensors of a ggml graph while it runs. llama-cpp-python has no bindings for these."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp
import numpy as np

from llava_trt_llama_cpp.messages import Array, Unusable


class Tensor(ctypes.Structure):
    """The start of `struct ggml_tensor`."""

    @property
    def sources(self) -> list["Tensor"]:
        return [source.contents for source in self.src if source]

    @property
    def values(self) -> Array:
        """Its own memory, with four axes."""
        shape = tuple(self.ne)[::-1]
        if self.type != llama_cpp.GGML_TYPE_F32:
            raise Unusable(f"llama.cpp's tensor {self.name.decode()} is not float32. Use a build for the CPU.")
        if not all(shape):
            return np.empty(shape, np.float32)
        size = 4 + sum((length - 1) * step for length, step in zip(self.ne, self.nb, strict=True))
        memory = (ctypes.c_char * size).from_address(self.data)
        return np.ndarray(shape, np.float32, memoryview(memory), strides=tuple(self.nb)[::-1])


Tensor._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(Tensor) * 10),
    ("view_src", ctypes.c_void_p),
    ("view_offs", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
]
Visit = Callable[[Tensor], bool]


class Watcher:
    """Give `callback` to a context as its `cb_eval`."""

    def __init__(self) -> None:
        self._visits: tuple[Visit, Visit] | None = None
        self._error: Exception | None = None
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(self._visit)

    @contextmanager
    def watching(self, before: Visit, after: Visit) -> Iterator[None]:
        """`before` says whether `after` wants a node once it is computed. `after` says whether to run on."""
        self._visits, self._error = (before, after), None
        try:
            yield
        finally:
            self._visits = None
        if self._error:
            raise self._error

    def _visit(self, address: int, asking: bool, _data: Any) -> bool:
        if self._visits is None:
            return not asking
        try:
            return self._visits[not asking](Tensor.from_address(address))
        except Exception as error:  # It cannot pass through C.
            self._error = error
            return False
