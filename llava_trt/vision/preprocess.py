"""An RGB image -> the tower's input, equal to that of transformers' Pillow processors."""

import numpy as np
from PIL.Image import Image

from llava_trt.checkpoint.description import Preprocessing
from llava_trt.checkpoint.processors import mean_colour
from llava_trt.dtypes import Array
from llava_trt.vision.geometry import cut
from llava_trt.vision.pixels import Pixels, TileLayout
from llava_trt.vision.resize import crop_centre, pad_to_square


def preprocess(settings: Preprocessing, tiling: bool, image: Image, threads: int = 1) -> Pixels:
    if settings.square == "pad":
        image = pad_to_square(image, mean_colour(settings.mean))
    elif settings.square == "crop":
        image = crop_centre(image, min(image.size))
    tiles = cut(settings.geometry, image, settings.resample, tiling, threads)
    tables = _normalised_levels(settings)
    width, height = tiles.images[0].size
    values = np.empty((len(tiles.images), 3, height, width), np.float32)
    for planes, tile in zip(values, tiles.images, strict=True):
        for plane, table, band in zip(planes, tables, tile.split(), strict=True):
            table.take(np.asarray(band), out=plane, mode="clip")
    return Pixels(values, TileLayout(image.width, image.height, tiles.rows, tiles.columns))


def _normalised_levels(settings: Preprocessing) -> Array:
    """[3, 256] float32: what each byte of each channel becomes, with transformers' roundings."""
    levels = (np.arange(256) * settings.rescale).astype(np.float32)
    mean, std = (np.array(values, np.float32)[:, None] for values in (settings.mean, settings.std))
    return (levels - mean) / std
