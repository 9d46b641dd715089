"""Writes ONNX nodes, and streams their weights to a file so that no more than one is in memory."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from llava_trt.dtypes import Array, numpy_dtype

# The newest opset and IR version that every supported TensorRT parses.
OPSET = 17
IR_VERSION = 8
_ALIGNMENT = 4096  # Runtimes map a weight in place only if it starts on a page.

Shape = Sequence[int | str]


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype))


class WeightFile:
    """External data that several graphs share: a tensor is written the first time that it is named."""

    def __init__(self, file: BinaryIO) -> None:
        self.tensors: dict[str, onnx.TensorProto] = {}
        self._file = file

    def add(self, name: str, make: Callable[[], Array]) -> str:
        if name not in self.tensors:
            values = np.ascontiguousarray(make())
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            tensor = onnx.TensorProto(
                name=name,
                dims=values.shape,
                data_type=element_type(values.dtype.name),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": Path(self._file.name).name, "offset": self._file.tell(), "length": values.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            self._file.write(values.reshape(-1).view(np.uint8).data)
            self.tensors[name] = tensor
        return name


class Graph:
    """Values are their names."""

    def __init__(self, weights: WeightFile) -> None:
        self.weights = weights
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}

    def input(self, name: str, dtype: str, shape: Shape) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def output(self, name: str, value: str, dtype: str, shape: Shape) -> None:
        """Declare `value` as an output. It is copied only if it was made under another name."""
        if value != name:
            self.node("Identity", [value], [name])
        self._outputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))

    def constant(self, value: Any, dtype: str = "int64") -> str:
        values = np.asarray(value).astype(numpy_dtype(dtype))
        key = (dtype, values.shape, values.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(values, f"constant.{len(self._constants)}")
        return self._constants[key].name

    def node(
        self, kind: str, inputs: Sequence[str], outputs: int | Sequence[str | None], **attributes: Any
    ) -> list[str]:
        """`kind` may start with a domain. An output given as None gets a fresh name, and "" is left out."""
        domain, _, operator = kind.rpartition(".")
        name = f"{operator}.{len(self._nodes)}"
        wanted = [None] * outputs if isinstance(outputs, int) else outputs
        names = [f"{name}:{index}" if output is None else output for index, output in enumerate(wanted)]
        self._nodes.append(helper.make_node(operator, inputs, names, name, domain=domain, **attributes))
        return names

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.node(kind, inputs, 1, **attributes)[0]

    def cast(self, value: str, source: str, target: str) -> str:
        return value if source == target else self.op("Cast", value, to=element_type(target))

    def reshape(self, value: str, *shape: int) -> str:
        """A 0 keeps that dimension."""
        return self.op("Reshape", value, self.constant(shape))

    def transpose(self, value: str, *order: int) -> str:
        return self.op("Transpose", value, perm=order)

    def unsqueeze(self, value: str, *axes: int) -> str:
        return self.op("Unsqueeze", value, self.constant(axes))

    def split(self, value: str, sizes: Sequence[int]) -> list[str]:
        return self.node("Split", [value, self.constant(sizes)], len(sizes), axis=-1)

    def slice(self, value: str, axis: int, start: int | str = 0, stop: int | str = 2**31 - 1) -> str:
        bounds = [bound if isinstance(bound, str) else self.constant([bound]) for bound in (start, stop, axis)]
        return self.op("Slice", value, *bounds)

    def stack(self, values: Sequence[str]) -> str:
        return self.op("Concat", *(self.unsqueeze(value, 0) for value in values), axis=0)

    def save(self, path: Path, without: Sequence[str] = ()) -> None:
        """Write the graph, less the outputs named and the nodes that only they need."""
        outputs = [output for output in self._outputs if output.name not in without]
        needed = {output.name for output in outputs}
        nodes = []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(name for name in node.input if name)
                nodes.append(node)
        tensors = [t for t in (*self._constants.values(), *self.weights.tensors.values()) if t.name in needed]
        graph = helper.make_graph(nodes[::-1], path.stem, self._inputs, outputs, tensors)
        domains = sorted({node.domain for node in nodes} | {""})
        opsets = [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="llava-trt")
        path.write_bytes(model.SerializeToString())
