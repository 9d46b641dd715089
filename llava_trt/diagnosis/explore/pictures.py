"""The pictures in our own requests."""

import io
from functools import cache, lru_cache
from typing import Literal

import numpy as np
from PIL import ExifTags, Image

from llava_trt.engine.probe_inputs import picture
from llava_trt.vision.pixels import ImageFile

_ROTATED_A_QUARTER_TURN = 6
JPEG_FIX = "Decode JPEG files as libjpeg does, with the colour planes interpolated. Until then, send PNG files."
_KEY_COLOUR = (10, 200, 90)

Form = Literal[
    "plain",
    "JPEG",
    "decoded JPEG",
    "dithered JPEG",
    "EXIF",
    "alpha",
    "on white",
    "key colour",
    "key colour as alpha",
    "grey",
    "grey as RGB",
    "palette",
    "WebP",
    "stored",
    "stored and touched",
    "reshaped",
]


@cache
def plain() -> ImageFile:
    return ImageFile(picture().tobytes(), "a drawing")


def flat() -> ImageFile:
    """No way of resizing, cropping or padding can change a square of one colour."""
    return filled((224, 224), (40, 110, 200))


@cache
def filled(size: tuple[int, int], colour: tuple[int, int, int]) -> ImageFile:
    return _file(Image.new("RGB", size, colour), "a picture of one colour")


@cache
def speckled(size: tuple[int, int]) -> ImageFile:
    """Sharp edges tell filters apart, and a drawing tells crops apart."""
    drawing = np.asarray(Image.open(io.BytesIO(plain().data)).convert("RGB").resize(size))
    specks = np.random.default_rng(size).integers(0, 2, drawing.shape) * 80
    return _file(Image.fromarray((drawing * 0.68 + specks).astype(np.uint8)), "a speckled drawing")


@cache
def at_size(side: int) -> ImageFile:
    return _file(Image.open(io.BytesIO(plain().data)).resize((side, side)), "a drawing of the tower's own size")


@cache
def compressed() -> tuple[ImageFile, ImageFile]:
    """A JPEG file, and its pixels as Pillow decodes them. JPEG decoders may differ in the last bits."""
    jpeg = _file(Image.open(io.BytesIO(plain().data)), "a JPEG image", "JPEG")
    return jpeg, as_png(jpeg)


def as_png(file: ImageFile) -> ImageFile:
    """A JPEG file's pixels and EXIF rotation. Any other file stays as it is."""
    if (image := Image.open(io.BytesIO(file.data))).format not in ("JPEG", "MPO"):
        return file
    exif = Image.Exif()
    if (turn := image.getexif().get(ExifTags.Base.Orientation)) in range(2, 9):
        exif[ExifTags.Base.Orientation] = turn
    return _file(image.convert("RGB"), "that image as Pillow decodes it", exif=exif or None)


def disguises(drops_alpha: bool = False) -> list[tuple[ImageFile, ImageFile]]:
    """Pairs of files that show the same picture: one that needs care, and a plain one."""
    return _disguises()[: 1 if drops_alpha else None]


@cache
def _disguises() -> list[tuple[ImageFile, ImageFile]]:
    upright = Image.open(io.BytesIO(plain().data))
    sideways = _sideways(upright)
    half = (0, 0, upright.width // 2, upright.height)
    opacity, on_white = Image.new("L", upright.size, 255), upright.copy()
    opacity.paste(0, half)
    on_white.paste("white", half)
    transparent = _file(Image.merge("RGBA", [*upright.split(), opacity]), "an image with transparency")
    return [(sideways, plain()), (transparent, _file(on_white, "that image on white"))]


@lru_cache(64)
def drawn(seed: tuple[int, int], size: tuple[int, int], form: Form) -> ImageFile:
    """Blocks of strong colours with specks, in a file of the given form."""
    (width, height), draws, name = size, np.random.default_rng(seed), "a picture of our own"
    block = max(min(size) // 5, 3)
    blocks = draws.integers(0, 6, (height // block + 1, width // block + 1, 3), np.uint8) * 51
    pixels = blocks.repeat(block, 0).repeat(block, 1)[:height, :width].copy()
    pixels[draws.random((height, width)) < 0.03] //= 255
    # A crop keeps the middle, so each change lies there too.
    lower, alpha = np.s_[height // 2 :], np.full((height, width, 1), 255, np.uint8)
    alpha[lower] = 0
    if form in ("alpha", "on white"):  # To drop alpha and to lay it on white then come to the same.
        pixels[lower] = 255
    elif form in ("key colour", "key colour as alpha"):
        pixels[lower] = _KEY_COLOUR
    elif form == "stored and touched":
        pixels[lower] = 255 - pixels[lower]
    elif form == "reshaped":
        pixels = pixels.reshape(width, height, 3)
    image = Image.fromarray(np.dstack([pixels, alpha]) if form in ("alpha", "key colour as alpha") else pixels)
    match form:
        case "JPEG":
            return _file(image, name, "JPEG", quality=95, subsampling="4:2:0")
        case "decoded JPEG":
            return as_png(drawn(seed, size, "JPEG"))
        case "dithered JPEG":  # By as much as two sound decoders differ.
            decoded = np.asarray(Image.open(io.BytesIO(drawn(seed, size, "JPEG").data)))
            dithered = (decoded + draws.integers(-1, 2, decoded.shape)).clip(0, 255).astype(np.uint8)
            return _file(Image.fromarray(dithered), name)
        case "EXIF":
            return _sideways(image)
        case "key colour":
            return _file(image, name, transparency=_KEY_COLOUR)
        case "grey" | "grey as RGB":
            return _file(image.convert("L").convert("L" if form == "grey" else "RGB"), name)
        case "palette":
            colours, indexes = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
            indexed = Image.fromarray(indexes.reshape(height, width).astype(np.uint8))
            indexed.putpalette(colours.tobytes())
            return _file(indexed, name)
        case "WebP":
            return _file(image, name, "WEBP", lossless=True)
    return _file(image, name, compress_level=0 if form.startswith("stored") else 6)


def _sideways(upright: Image.Image) -> ImageFile:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = _ROTATED_A_QUARTER_TURN
    return _file(upright.transpose(Image.Transpose.ROTATE_90), "an image with an EXIF rotation", exif=exif)


def _file(image: Image.Image, name: str, format: str = "PNG", **options: object) -> ImageFile:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return ImageFile(buffer.getvalue(), name)
