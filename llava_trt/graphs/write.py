"""Writes a model's graphs into a folder. A part's dialects share one file of weights."""

from collections.abc import Callable, Sequence
from pathlib import Path

from llava_trt.checkpoint.description import Vision
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.graphs.builder import Graph, WeightFile
from llava_trt.graphs.decoder import emit_decoder
from llava_trt.graphs.files import Dialect, Part, graph_path
from llava_trt.graphs.fused import FusedLayers
from llava_trt.graphs.layers import Layers
from llava_trt.graphs.portable import PortableLayers
from llava_trt.graphs.vision import emit_projector, emit_tower
from llava_trt.progress import progress


def write_tower(
    checkpoint: Checkpoint,
    vision: Vision,
    folder: Path,
    dialects: Sequence[Dialect],
    dtype: str,
    tapped: Dialect = "fused",
) -> None:
    with progress("Writing the vision graphs", vision.tower.layers * len(dialects)) as advance:

        def emit(layers: Layers) -> None:
            emit_tower(layers, vision.tower, lambda: advance(1))

        _write(checkpoint, folder, "vision", dialects, dtype, emit, tapped)


def write_projector(
    checkpoint: Checkpoint, vision: Vision, folder: Path, dialects: Sequence[Dialect], dtype: str
) -> None:
    hidden_size = checkpoint.description.decoder.hidden_size
    _write(checkpoint, folder, "projector", dialects, dtype, lambda layers: emit_projector(layers, vision, hidden_size))


def write_vision(checkpoint: Checkpoint, folder: Path, dialects: Sequence[Dialect], dtype: str) -> None:
    if vision := checkpoint.description.vision:
        write_tower(checkpoint, vision, folder, dialects, dtype)
        write_projector(checkpoint, vision, folder, dialects, dtype)


def write_decoder(
    checkpoint: Checkpoint, folder: Path, dialects: Sequence[Dialect], dtype: str, max_seq_len: int
) -> None:
    decoder = checkpoint.description.decoder
    with progress("Writing the decoder graphs", decoder.layers * len(dialects)) as advance:

        def emit(layers: Layers) -> None:
            emit_decoder(layers, decoder, max_seq_len, lambda: advance(1))

        _write(checkpoint, folder, "decoder", dialects, dtype, emit)


def _write(
    checkpoint: Checkpoint,
    folder: Path,
    part: Part,
    dialects: Sequence[Dialect],
    dtype: str,
    emit: Callable[[Layers], None],
    tapped: Dialect = "fused",
) -> None:
    with (folder / f"{part}.weights").open("wb") as file:
        shared = WeightFile(file)
        for dialect in dialects:
            graph = Graph(shared)
            emit((FusedLayers if dialect == "fused" else PortableLayers)(graph, checkpoint.weights, dtype))
            # Taps get a graph of their own, since extra outputs would slow the one that serves.
            graph.save(graph_path(folder, part, dialect), without=["taps"])
            if dialect == tapped and part != "projector":
                graph.save(graph_path(folder, part, dialect, taps=True))
