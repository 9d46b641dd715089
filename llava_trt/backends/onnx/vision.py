"""The tower and the projector."""

import threading
from pathlib import Path

import numpy as np

from llava_trt.backends.base import Engine
from llava_trt.backends.onnx.bfloat16_tower import Bfloat16Session
from llava_trt.backends.onnx.session import Cores, Session
from llava_trt.dtypes import Array
from llava_trt.graphs.files import INTEGER_PARTS, graph_path


class Tower:
    """Runs a tile at a time: a CPU gains nothing from more, and others get their turn between tiles."""

    def __init__(self, engine: Engine, cores: Cores) -> None:
        folder, vision, bfloat16 = engine.folder, engine.description.vision, engine.settings.vision_dtype == "bfloat16"
        self._plain: Session
        self._tapped: Session
        if vision and "vision" in engine.details.get(INTEGER_PARTS, ()):
            from llava_trt.backends.onnx.integer import IntegerTowerSession

            self._plain = self._tapped = IntegerTowerSession(folder, vision.tower, cores)
        else:
            session = Bfloat16Session if bfloat16 else Session
            self._plain, self._tapped = (
                session(graph_path(folder, "vision", "portable" if bfloat16 else "fused", taps), cores)
                for taps in (False, True)
            )
        # Several images' tiles would otherwise queue for the cores together, all ahead of the next decode step.
        self._one_tile = threading.Lock()

    def __call__(self, pixel_values: Array) -> Array:
        return np.concatenate(self._each_tile(self._plain, "features", pixel_values))

    def taps(self, pixel_values: Array) -> Array:
        return np.concatenate(self._each_tile(self._tapped, "taps", pixel_values), axis=1)

    def close(self) -> None:
        self._plain.close()
        self._tapped.close()

    def _each_tile(self, session: Session, output: str, pixel_values: Array) -> list[Array]:
        results = []
        for tile in pixel_values:
            with self._one_tile:
                results.append(session.run(output, {"pixel_values": np.ascontiguousarray(tile[None], np.float32)}))
        return results


class Projector:
    def __init__(self, folder: Path, cores: Cores) -> None:
        self._session = Session(graph_path(folder, "projector", "fused"), cores)

    def __call__(self, features: Array) -> Array:
        embeds: Array = self._session.run("image_embeds", {"features": np.ascontiguousarray(features, np.float32)})
        return embeds

    def close(self) -> None:
        self._session.close()
