"""A user's ONNX file, on ONNX Runtime and the CPU."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from llava_trt.backends.onnx.session import open_session
from llava_trt.backends.trtllm.worker.plan import Port
from llava_trt.cores import usable_cores
from llava_trt.dtypes import Array, numpy_dtype
from llava_trt.errors import EngineError, UserError, first_line

_DTYPES = {"float": "float32", "double": "float64"}


class OnnxGraph:
    def __init__(self, path: Path, threads: int | None) -> None:
        self._path = path
        self.weights_dtype, self.weight_files = _read_weights(path)
        try:
            self._session = open_session(path, threads or usable_cores())
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise UserError(
                f"ONNX Runtime cannot load {path} on the CPU ({first_line(error)}). "
                "Export it in float32 or float16 with standard operators, or give a plan built from it."
            ) from None
        self.inputs = list(map(_port, self._session.get_inputs()))
        self.outputs = list(map(_port, self._session.get_outputs()))

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        feeds = {port.name: np.ascontiguousarray(inputs[port.name], numpy_dtype(port.dtype)) for port in self.inputs}
        try:
            results = self._session.run(list(outputs), feeds)
        except Exception as error:
            raise EngineError(
                f"ONNX Runtime failed on {self._path} ({first_line(error)}). Check the export, and the free memory."
            ) from None
        return {name: np.asarray(values, np.float32) for name, values in zip(outputs, results, strict=True)}

    def close(self) -> None:
        self._session = None


def _port(declared: Any) -> Port:
    kind = declared.type.removeprefix("tensor(").removesuffix(")")
    bounds = [(size, size) if isinstance(size, int) and size > 0 else (1, None) for size in declared.shape]
    return Port(declared.name, _DTYPES.get(kind, kind), bounds)


def _read_weights(path: Path) -> tuple[str | None, list[Path]]:
    """The dtype of most weights, and the files of those that are stored outside."""
    try:
        tensors = list(_tensors(onnx.load(path, format="protobuf", load_external_data=False).graph))
    except DecodeError:
        raise UserError(f"{path} is damaged, or is not an ONNX file. Export or copy it again.") from None
    counts: Counter[int] = Counter()
    for tensor in tensors:
        counts[tensor.data_type] += math.prod(tensor.dims)
    usual: dict[int, str] = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}
    files = sorted({path.parent / ExternalDataInfo(each).location for each in tensors if uses_external_data(each)})
    for file in files:
        if not file.is_file():
            raise UserError(f"{path} keeps weights in {file}, which is missing. Copy it beside the ONNX file.")
    return usual.get(max(counts, key=counts.__getitem__, default=0)), files


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)
