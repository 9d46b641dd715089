"""An image as it passes from stage to stage."""

import hashlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Any

from llava_trt.dtypes import Array


@dataclass(frozen=True)
class ImageFile:
    data: bytes = field(repr=False)
    name: str = field(default="the image", compare=False)
    """What error messages call it."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class TileLayout:
    """The decoded image's size, and the grid that it was cut into: 0 by 0 if it was not cut."""

    width: int
    height: int
    rows: int = 0
    columns: int = 0

    def portable(self) -> tuple[int | str, ...]:
        """As JSON values, for `layout_from`. A caller's stage may count in NumPy's integers."""
        return tuple(value if isinstance(value, str) else int(value) for value in astuple(self))


@dataclass(frozen=True)
class ProcessorLayout(TileLayout):
    """The layout of an image for a model that has no description."""

    extras: str = field(default="{}", repr=False)
    """JSON: all that the image processor gave beside the pixels, such as a grid or a mask."""


def layout_from(values: Sequence[Any]) -> TileLayout:
    return (ProcessorLayout if isinstance(values[-1], str) else TileLayout)(*values)


@dataclass(frozen=True)
class Pixels:
    values: Array  # [tiles, 3, size, size] float32. With a `ProcessorLayout`, the shape is the model's own.
    layout: TileLayout


@dataclass(frozen=True)
class ImageFeatures:
    rows: Array  # [image tokens, hidden] float32
    layout: TileLayout
