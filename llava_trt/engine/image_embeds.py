"""The stages around a tower and a projector that run as one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from llava_trt import stages
from llava_trt.checkpoint.description import Vision
from llava_trt.dtypes import Array
from llava_trt.errors import UserError
from llava_trt.vision.any_resolution import join_tiles
from llava_trt.vision.pixels import TileLayout


@dataclass(frozen=True)
class FusedTower:
    """A caller's function from pixels to image embeddings, as the vision stage."""

    function: Callable[[Array], Any]
    holds_projector: ClassVar[bool] = True

    def __call__(self, pixel_values: Array) -> Array:
        given = self.function(pixel_values)
        rows = np.asarray(given.detach().float().cpu() if hasattr(given, "detach") else given, np.float32)
        if rows.ndim != 2:
            return rows
        tiles = 1 if len(rows) % len(pixel_values) else len(pixel_values)
        return rows.reshape(tiles, len(rows) // tiles, rows.shape[1])


def joining(vision: Vision, hidden_size: int, newline: Array | None, source: str) -> stages.Projector:
    """The projector stage after a tower that holds the projector. It only joins the tiles' rows."""
    newline = None if newline is None else newline.astype(np.float32)

    def join(tiles: Array, layout: TileLayout) -> Array:
        return tiles.reshape(-1, hidden_size) if newline is None else join_tiles(vision, newline, tiles, layout)

    return checking(join, (vision.rows_per_tile, hidden_size), source)


def checking(projector: stages.Projector, shape: tuple[int, int], source: str) -> stages.Projector:
    """A wrong shape is refused here and not in the vision stage, whose output a diagnosis must get to see."""

    def checked(tiles: Array, layout: TileLayout) -> Array:
        if tiles.shape[1:] != shape:
            kept = tiles.shape[1:] == (shape[0] + 1, shape[1])
            fix = "Drop the class token, which is the first row." if kept else "Check it with `llava-trt diagnose`."
            raise UserError(
                f"{source} gave {list(tiles.shape)}, and this model needs [tiles, {shape[0]}, {shape[1]}]. {fix}"
            )
        return projector(tiles, layout)

    return checked
