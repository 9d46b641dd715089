"""Finds a user's engine's input, output, dtype and batch sizes by looking at it, and runs it as the vision stage."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from llava_trt.backends.trtllm.worker.plan import Port
from llava_trt.backends.vision_engine.files import EngineFiles
from llava_trt.backends.vision_engine.graph import Graph, list_tensors
from llava_trt.checkpoint.description import Vision
from llava_trt.checkpoint.folders import file_digest, joint_digest
from llava_trt.dtypes import Array
from llava_trt.errors import EngineError, UserError
from llava_trt.options import DType, LoadOptions

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_SHORT_FLOATS: tuple[DType, ...] = ("bfloat16", "float16")  # The coarser first.


@dataclass(frozen=True)
class _Output:
    port: Port
    rows: int
    """Per tile."""
    width: int
    holds_projector: bool
    rows_off: int
    """How far `rows` is from the model's."""


class VisionEngine:
    """[tiles, 3, size, size] -> [tiles, rows, width] float32. The rows are as many as the engine gives."""

    def __init__(self, files: EngineFiles, graph: Graph, vision: Vision, hidden_size: int) -> None:
        self.files = files
        self._graph = graph
        self._one_run = threading.Lock()
        self._closed = False
        self._size = vision.tower.image_size
        self._pixels, self._mask = self._find_inputs()
        leading = self._pixels.bounds[:-3]
        # Of [batch, images, 3, size, size], the tiles go along whichever axis takes more.
        self._axis = max(reversed(range(len(leading))), key=lambda axis: leading[axis][1] or np.inf)
        self._fewest, most = leading[self._axis]
        self._most = most or self._fewest  # With no limit it is an ONNX file, and a CPU gains nothing from more.
        self._output = self._find_output({False: vision.tower.feature_shape, True: (vision.rows_per_tile, hidden_size)})
        self.holds_projector = self._output.holds_projector
        self.gives_wrong_rows = self._output.rows_off > 0
        seen = (self._pixels.dtype, self._output.port.dtype, graph.weights_dtype)
        self.dtype: DType = next((dtype for dtype in _SHORT_FLOATS if dtype in seen), "float32")
        """The coarsest that shows from outside."""
        self.digest = joint_digest(
            map(file_digest, filter(None, [files.path, files.newline_file, *graph.weight_files]))
        )

    def __call__(self, pixel_values: Array) -> Array:
        if pixel_values.shape[1:] != (3, self._size, self._size):
            raise UserError(
                f"The pixels have shape {list(pixel_values.shape)}, but the vision engine takes "
                f"[tiles, 3, {self._size}, {self._size}]. Check the stage that made them."
            )
        starts = range(0, len(pixel_values), self._most)
        return np.concatenate([self._run(pixel_values[start : start + self._most]) for start in starts])

    def close(self) -> None:
        with self._one_run:
            if not self._closed:
                self._closed = True
                self._graph.close()

    def _run(self, tiles: Array) -> Array:
        output, count = self._output, max(len(tiles), self._fewest)
        # Not with zeros: Idefics3 drops a tile of those as padding.
        padded = np.pad(tiles, [(0, count - len(tiles)), (0, 0), (0, 0), (0, 0)], mode="edge")
        with self._one_run:
            if self._closed:
                raise EngineError("The model is closed. Load it again.")
            values = self._graph.run(self._feed(padded), [output.port.name])[output.port.name]
        if values.size != count * output.rows * output.width:
            raise EngineError(
                f"The vision engine {self.files.path} gave {list(values.shape)} for {count} tiles, and {output.rows} "
                f"rows a tile for {self._fewest}. Export it with a dynamic batch axis."
            )
        return values.reshape(count, output.rows, output.width)[: len(tiles)]

    def _feed(self, tiles: Array) -> dict[str, Array]:
        leading = [len(tiles) if axis == self._axis else 1 for axis in range(len(self._pixels.bounds) - 3)]
        feed = {self._pixels.name: np.asarray(tiles, np.float32).reshape(*leading, *tiles.shape[1:])}
        if self._mask:  # Tiles are never padded, so every pixel counts.
            feed[self._mask.name] = np.ones((*leading, *tiles.shape[2:]), np.float32)
        return feed

    def _find_inputs(self) -> tuple[Port, Port | None]:
        """The pixels and, as Idefics3's exports have it, their mask."""
        size, inputs = self._size, self._graph.inputs
        pixels = [port for port in inputs if port.dtype in _FLOATS and len(port.bounds) in (4, 5)]
        pixels = [port for port in pixels if port.admits(3, size, size)]
        if len(pixels) == 1 and sum(low > 1 for low, _ in pixels[0].bounds[:-3]) < 2:
            others, rank = [port for port in inputs if port is not pixels[0]], len(pixels[0].bounds) - 1
            masks = [port for port in others if port.dtype == "bool" and len(port.bounds) == rank]
            if others == [port for port in masks if port.admits(size, size)][:1]:
                return pixels[0], next(iter(others), None)
        raise self._refusal(
            f"does not take this model's pixels, [tiles, 3, {size}, {size}], as its one input",
            "Export this model's tower with that input alone.",
        )

    def _find_output(self, shapes: Mapping[bool, tuple[int, int]]) -> _Output:
        """By a run, since an export seldom declares its outputs' sizes. `shapes` are without and with the projector."""
        ports = [port for port in self._graph.outputs if port.dtype in _FLOATS]
        tiles = np.ones((self._fewest, 3, self._size, self._size), np.float32)
        results = self._graph.run(self._feed(tiles), [port.name for port in ports]) if ports else {}
        found = []
        for port in ports:
            values = results[port.name]
            for fused, (wanted, width) in shapes.items():
                rows, rest = divmod(values.size, len(tiles) * width)
                pooled = rows <= 1 < wanted
                if values.shape[-1:] == (width,) and not (rest or pooled):
                    found.append(_Output(port, rows, width, fused, abs(rows - wanted)))
        if self.files.from_nvidia_example:
            found = [output for output in found if output.holds_projector] or found
        least = min((output.rows_off for output in found), default=0)
        best = [output for output in found if output.rows_off == least]
        tower, projected = (list(shapes[fused]) for fused in (False, True))
        if not best:
            raise self._refusal(
                f"gives neither this model's tower features, {tower} a tile, nor its image embeddings, {projected}",
                "Export it from this checkpoint.",
            )
        if len({output.port.name for output in best}) > 1:
            raise self._refusal(
                f"has several outputs that could be the tower's, {tower} a tile, or the projector's, {projected}",
                "Export it with one.",
            )
        if best[1:]:
            raise self._refusal(
                f"may or may not hold the projector, as this model's tower gives {tower} and its projector {projected}",
                "Run it from Python, with model.replace(vision=...) or model.replace(image_embeds=...).",
            )
        return best[0]

    def _refusal(self, problem: str, fix: str) -> UserError:
        return UserError(f"The vision engine {self.files.path} {problem}. {list_tensors(self._graph)} {fix}")


def open_graph(files: EngineFiles, options: LoadOptions) -> Graph:
    if files.is_onnx:
        from llava_trt.backends.vision_engine.onnx_file import OnnxGraph

        return OnnxGraph(files.path, options.threads)
    from llava_trt.backends.vision_engine.plan_file import open_plan

    return open_plan(files, options)
