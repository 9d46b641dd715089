"""Writes a model's graphs into a folder. A part's dialects share one file of weights."""

from collections.abc import Callable, Sequence
from pathlib import Path

from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.graphs.builder import Graph, WeightFile
from llava_trt.graphs.decoder import emit_decoder
from llava_trt.graphs.files import Dialect, Part, graph_path
from llava_trt.graphs.fused import FusedLayers
from llava_trt.graphs.layers import Layers
from llava_trt.graphs.portable import PortableLayers
from llava_trt.graphs.vision import emit_projector, emit_tower
from llava_trt.graphs.weight_plan import PlannedWeights
from llava_trt.progress import progress


def write_vision(
    checkpoint: Checkpoint,
    folder: Path,
    dialects: Sequence[Dialect],
    dtype: str,
    quantization: str | None = None,
    tapped: Dialect = "fused",
) -> None:
    """Write the tower and the projector, if the model has them. Only the tower is quantised."""
    vision, hidden_size = checkpoint.description.vision, checkpoint.description.decoder.hidden_size
    if vision is None:
        return
    with progress("Writing the vision graphs", vision.tower.layers * len(_able(dialects, quantization))) as advance:

        def tower(layers: Layers) -> None:
            emit_tower(layers, vision.tower, lambda: advance(1))

        def projector(layers: Layers) -> None:
            emit_projector(layers, vision, hidden_size)

        _write(checkpoint, folder, "vision", dialects, dtype, quantization, tower, tapped)
        _write(checkpoint, folder, "projector", dialects, dtype, None, projector)


def write_decoder(
    checkpoint: Checkpoint,
    folder: Path,
    dialects: Sequence[Dialect],
    dtype: str,
    max_seq_len: int,
    quantization: str | PlannedWeights | None = None,
) -> None:
    decoder = checkpoint.description.decoder
    with progress("Writing the decoder graphs", decoder.layers * len(_able(dialects, quantization))) as advance:

        def emit(layers: Layers) -> None:
            emit_decoder(layers, decoder, max_seq_len, lambda: advance(1))

        _write(checkpoint, folder, "decoder", dialects, dtype, quantization, emit)


def _able(dialects: Sequence[Dialect], quantization: str | PlannedWeights | None) -> list[Dialect]:
    """The portable dialect has no quantised operators."""
    return [dialect for dialect in dialects if dialect == "fused" or quantization is None]


def _write(
    checkpoint: Checkpoint,
    folder: Path,
    part: Part,
    dialects: Sequence[Dialect],
    dtype: str,
    quantization: str | PlannedWeights | None,
    emit: Callable[[Layers], None],
    tapped: Dialect = "fused",
) -> None:
    with (folder / f"{part}.weights").open("wb") as file:
        shared = WeightFile(file)
        for dialect in _able(dialects, quantization):
            graph = Graph(shared)
            if dialect == "fused":
                emit(FusedLayers(graph, checkpoint.weights, dtype, quantization))
            else:
                emit(PortableLayers(graph, checkpoint.weights, dtype))
            # Taps get a graph of their own, since extra outputs would slow the one that serves.
            graph.save(graph_path(folder, part, dialect), without=["taps"])
            if dialect == tapped and part != "projector":
                graph.save(graph_path(folder, part, dialect, taps=True))
