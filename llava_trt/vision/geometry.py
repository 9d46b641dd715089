"""How an image becomes square tiles. Each kind of geometry registers one function.

The order of the resizes and their rounding follow transformers, since each one shows in the pixels.
"""

import math
from dataclasses import dataclass
from functools import singledispatch

from PIL.Image import Image

from llava_trt.checkpoint.description import AnyResolution, GridTiles, SingleTile
from llava_trt.vision.any_resolution import best_grid
from llava_trt.vision.resize import Size, crop_centre, resize, resize_cropped, resize_padded

# Idefics3 caps its first resize here, whatever the config says.
_GRID_MAX_EDGE = 4096


@dataclass(frozen=True)
class Tiles:
    images: list[Image]
    rows: int = 0
    columns: int = 0


@singledispatch
def cut(geometry: object, image: Image, resample: int, tiling: bool, threads: int = 1) -> Tiles:
    raise NotImplementedError(f"No tiling is registered for {type(geometry).__name__}.")


@cut.register
def _single(geometry: SingleTile, image: Image, resample: int, tiling: bool, threads: int = 1) -> Tiles:
    size = image.size
    if geometry.pad_to_square is not None:
        side = geometry.exact_size or geometry.shortest_edge or max(size)
        image = resize_padded(image, geometry.pad_to_square, side, resample)
    elif geometry.exact_size:
        image = resize(image, (geometry.exact_size, geometry.exact_size), resample, threads)
    elif edge := geometry.shortest_edge:
        size = _oriented(image.size, int(edge * max(size) / min(size)), edge)
        image = resize_cropped(image, size, geometry.crop or edge, resample, threads)
    return Tiles([crop_centre(image, geometry.crop) if geometry.crop else image])


@cut.register
def _grid(geometry: GridTiles, image: Image, resample: int, tiling: bool, threads: int = 1) -> Tiles:
    tile = geometry.tile
    if geometry.longest_edge:
        image = resize(image, _fit_longest_edge(image.size, geometry.longest_edge), resample, threads)
    if not (tiling and geometry.split):
        return Tiles([resize(image, (tile, tile), resample, threads)])
    long_side = math.ceil(max(image.size) / tile) * tile
    short_side = math.ceil(max(_short_side(image.size, long_side), 1) / tile) * tile
    image = resize(image, _oriented(image.size, long_side, short_side), resample, threads)
    if long_side == tile:
        return Tiles([image])
    whole = resize(image, (tile, tile), resample, threads)
    return Tiles([*_pieces(image, tile), whole], image.height // tile, image.width // tile)


@cut.register
def _any_resolution(geometry: AnyResolution, image: Image, resample: int, tiling: bool, threads: int = 1) -> Tiles:
    tile = geometry.tile
    if not tiling and geometry.untiled_fill:
        return Tiles([resize_padded(image, geometry.untiled_fill, tile, resample)])
    whole = resize(image, (tile, tile), resample, threads)
    if not tiling:
        return Tiles([whole])
    rows, columns = best_grid(geometry, image.size)
    width, height = columns * tile, rows * tile
    if width / image.width < height / image.height:
        size = width, min(math.ceil(image.height * (width / image.width)), height)
    else:
        size = min(math.ceil(image.width * (height / image.height)), width), height
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    # Black beyond the edges.
    canvas = resize(image, size, resample, threads).crop((-left, -top, width - left, height - top))
    return Tiles([whole, *_pieces(canvas, tile)], rows, columns)


def _pieces(image: Image, tile: int) -> list[Image]:
    tops, lefts = range(0, image.height, tile), range(0, image.width, tile)
    return [image.crop((left, top, left + tile, top + tile)) for top in tops for left in lefts]


def _fit_longest_edge(size: Size, edge: int) -> Size:
    short_side = _short_side(size, edge)
    size = _oriented(size, edge, max(short_side + short_side % 2, 1))
    if max(size) > _GRID_MAX_EDGE:
        size = _oriented(size, _GRID_MAX_EDGE, max(_short_side(size, _GRID_MAX_EDGE), 1))
    return size


def _short_side(size: Size, long_side: int) -> int:
    aspect = size[0] / size[1]
    return int(long_side / aspect if size[0] >= size[1] else long_side * aspect)


def _oriented(like: Size, long_side: int, short_side: int) -> Size:
    return (long_side, short_side) if like[0] >= like[1] else (short_side, long_side)
