"""The tower and the projector as plans. The trtllm back end uses them too."""

import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llava_trt import stages
from llava_trt.backends.base import BuildSettings, Engine, TileProjector
from llava_trt.backends.tensorrt import availability
from llava_trt.backends.tensorrt.gpu import Gpu
from llava_trt.backends.tensorrt.signatures import Signature, vision_signatures
from llava_trt.checkpoint.description import ModelDescription
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.dtypes import Array
from llava_trt.errors import validated
from llava_trt.options import Frozen, LoadOptions

# A decode step waits for the whole run.
_TILES_PER_RUN = 1


class VisionDetails(Frozen):
    built_with: dict[str, str]
    max_tiles: int

    def signatures(self, description: ModelDescription) -> tuple[Signature, ...]:
        if description.vision is None:
            return ()
        return vision_signatures(description.vision, description.decoder.hidden_size, self.max_tiles)


@dataclass(frozen=True)
class VisionPlans:
    tower: stages.VisionTower
    projector: TileProjector
    close: Callable[[], None]


class _TileStage:
    """A plan with one input and one output, each a row of tiles."""

    def __init__(self, gpu: Gpu, signature: Signature, max_tiles: int) -> None:
        self._device, self._max_tiles = gpu.device, max_tiles
        self.plan = functools.cache(lambda: gpu.load(signature))
        (self._input,), (self._output,) = signature.inputs, signature.outputs
        self._turns = gpu.turns
        self._one_run = threading.Lock()  # So that only one image at a time queues ahead of a decode step.

    def __call__(self, tiles: Array) -> Array:
        starts = range(0, len(tiles), self._max_tiles)
        return np.concatenate([self._run(tiles[start : start + self._max_tiles]) for start in starts])

    def _run(self, tiles: Array) -> Array:
        sizes = {"tiles": len(tiles)}
        with self._one_run, self._turns.turn(), self._device.turn():
            plan = self.plan()
            plan.upload(self._input, tiles, sizes)
            plan.run(0, sizes)
            return plan.download(self._output, sizes)


def build_vision(checkpoint: Checkpoint, settings: BuildSettings, folder: Path, device: int = 0) -> dict[str, Any]:
    """Write the plans, if the model has a tower. Return the JSON that `open_vision` takes."""
    from llava_trt.backends.tensorrt.builder import build_plans
    from llava_trt.graphs.write import write_vision

    details = VisionDetails(built_with=availability.environment(device), max_tiles=_TILES_PER_RUN)
    build_plans(
        lambda scratch: write_vision(checkpoint, scratch, ("portable",), settings.vision_dtype),
        details.signatures(checkpoint.description),
        folder,
        device,
    )
    return details.model_dump()


def open_vision(engine: Engine, details: Mapping[str, Any], options: LoadOptions) -> VisionPlans:
    known = validated(VisionDetails, details, "manifest entry")
    gpu = Gpu(engine, known.built_with, options)
    with ExitStack() as on_failure:
        on_failure.callback(gpu.close)
        gpu.require_memory(known.signatures(engine.description))
        plans = load_vision(gpu, engine.description, known, options)
        on_failure.pop_all()
    return plans


def load_vision(gpu: Gpu, description: ModelDescription, details: VisionDetails, options: LoadOptions) -> VisionPlans:
    if description.vision is None:
        return VisionPlans(stages.no_vision, stages.no_vision, gpu.close)
    tower, projector = (_TileStage(gpu, signature, details.max_tiles) for signature in details.signatures(description))
    if not options.vision_engine:  # With one, a plan loads only if it comes to run.
        tower.plan()
        projector.plan()
    return VisionPlans(tower, projector, gpu.close)
