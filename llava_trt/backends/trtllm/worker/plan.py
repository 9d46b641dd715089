"""Runs any TensorRT plan on NumPy arrays. llava-trt's own process uses it too, so it is handed its libraries."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "bool": 1, "int64": 8}  # No other type is wider than 4.


class PlanError(Exception):
    """TensorRT's log has the cause."""


class Port(NamedTuple):
    """An input or an output."""

    name: str
    dtype: str
    bounds: Sequence[tuple[int, int | None]]
    """Each axis's smallest and largest size. None: there is no limit, or it is not declared."""

    def admits(self, *sizes: int) -> bool:
        """Whether the last axes can have these sizes."""
        pairs = zip(sizes, self.bounds[-len(sizes) :], strict=True)
        return all(low <= size <= (high or size) for size, (low, high) in pairs)


class PlanRunner:
    """It uses the plan's first profile. One thread at a time may call it."""

    def __init__(self, runtime: Any, cuda: Any, path: Path, device: int) -> None:
        self._cuda, self._device = cuda, device
        self._call("cudaSetDevice", device)
        self._runtime = runtime  # It must outlive the engine.
        self._engine = engine = runtime.deserialize_cuda_engine(path.read_bytes())
        _require(engine is not None, "the plan did not load")
        self._context = engine.create_execution_context()
        _require(self._context is not None, "the plan got no execution context")
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            layout = engine.get_tensor_format(name).name
            _require(layout == "LINEAR", f"the plan's tensor {name!r} has the format {layout}, not LINEAR")
            is_input, shape = engine.get_tensor_mode(name).name == "INPUT", tuple(engine.get_tensor_shape(name))
            bounds: list[tuple[int, int | None]] = [(1, None) if size < 0 else (size, size) for size in shape]
            if is_input and -1 in shape:
                smallest, _, largest = engine.get_tensor_profile_shape(name, 0)
                bounds = [(max(low, 1), high) for low, high in zip(smallest, largest, strict=True)]
            kind = engine.get_tensor_dtype(name).name
            (self.inputs if is_input else self.outputs).append(Port(name, _DTYPES.get(kind, kind.lower()), bounds))

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        """Takes and gives float32."""
        cuda, context = self._cuda, self._context
        self._call("cudaSetDevice", self._device)  # The current device is a property of the thread.
        given = {port.name: _narrowed(inputs[port.name], port.dtype) for port in self.inputs}
        for name, values in given.items():
            _require(context.set_input_shape(name, values.shape), f"the plan refused the shape {list(values.shape)}")
        shapes = {port.name: tuple(context.get_tensor_shape(port.name)) for port in self.outputs}
        _require(all(-1 not in shape for shape in shapes.values()), "the plan's output sizes depend on its data")
        wanted = [port for port in self.outputs if port.name in outputs]
        results = {port.name: _narrowed(np.zeros(shapes[port.name], np.float32), port.dtype) for port in wanted}
        sizes = {name: values.nbytes for name, values in given.items()}
        sizes |= {port.name: math.prod(shapes[port.name]) * _ITEM_BYTES.get(port.dtype, 4) for port in self.outputs}
        with ExitStack() as held:
            addresses = {}
            for name, size in sizes.items():
                addresses[name] = int(self._call("cudaMalloc", max(size, 1))[0])
                held.callback(cuda.cudaFree, addresses[name])
                _require(context.set_tensor_address(name, addresses[name]), f"the plan did not bind {name!r}")
            stream = int(self._call("cudaStreamCreateWithFlags", cuda.cudaStreamNonBlocking)[0])
            held.callback(cuda.cudaStreamDestroy, stream)
            held.callback(self._call, "cudaStreamSynchronize", stream)
            up, down = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice, cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
            for name, values in given.items():
                self._call("cudaMemcpyAsync", addresses[name], values.ctypes.data, values.nbytes, up, stream)
            _require(context.execute_async_v3(stream), "the plan did not run")
            for name, values in results.items():
                self._call("cudaMemcpyAsync", values.ctypes.data, addresses[name], values.nbytes, down, stream)
        return {port.name: _widened(results[port.name], port.dtype) for port in wanted}

    def close(self) -> None:
        self._context = self._engine = self._runtime = None

    def _call(self, function: str, *arguments: Any) -> list[Any]:
        status, *values = getattr(self._cuda, function)(*arguments)
        _require(not int(status), f"{function} failed with {status.name}")
        return values


def _require(succeeded: bool, otherwise: str) -> None:
    if not succeeded:
        raise PlanError(otherwise)


def _narrowed(values: Array, dtype: str) -> Array:
    """NumPy has no bfloat16, so that is the upper half of each float32's bits, rounded to even."""
    if dtype != "bfloat16":
        return np.ascontiguousarray(values, dtype)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    rounded: Array = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    return rounded


def _widened(values: Array, dtype: str) -> Array:
    return (values.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else values.astype(np.float32)
