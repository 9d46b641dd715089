"""An engine as its runtime shows it, before anything is known of what it computes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from llava_trt.backends.trtllm.worker.plan import Port
from llava_trt.dtypes import Array


class Graph(Protocol):
    @property
    def inputs(self) -> Sequence[Port]: ...

    @property
    def outputs(self) -> Sequence[Port]: ...

    @property
    def weights_dtype(self) -> str | None:
        """That of most weights, where they can be seen."""
        ...

    @property
    def weight_files(self) -> Sequence[Path]:
        """Those beside the engine's own file."""
        ...

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        """Takes and gives float32, whatever the tensors' dtypes. One thread at a time may call it."""
        ...

    def close(self) -> None: ...


def list_tensors(graph: Graph) -> str:
    def listed(ports: Sequence[Port]) -> str:
        return "; ".join(f"{port.name!r} {port.dtype} [{', '.join(map(_size, port.bounds))}]" for port in ports)

    return f"Its inputs: {listed(graph.inputs) or 'none'}. Its outputs: {listed(graph.outputs) or 'none'}."


def _size(bounds: tuple[int, int | None]) -> str:
    low, high = bounds
    return "any" if high is None else str(low) if low == high else f"{low} to {high}"
