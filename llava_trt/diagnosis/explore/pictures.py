"""The pictures in our own requests."""

import io
from functools import cache

import numpy as np
from PIL import ExifTags, Image

from llava_trt.engine.probe_inputs import picture
from llava_trt.vision.pixels import ImageFile

_ROTATED_A_QUARTER_TURN = 6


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
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = _ROTATED_A_QUARTER_TURN
    sideways = _file(upright.transpose(Image.Transpose.ROTATE_90), "an image with an EXIF rotation", exif=exif)
    half = (0, 0, upright.width // 2, upright.height)
    opacity, on_white = Image.new("L", upright.size, 255), upright.copy()
    opacity.paste(0, half)
    on_white.paste("white", half)
    transparent = _file(Image.merge("RGBA", [*upright.split(), opacity]), "an image with transparency")
    return [(sideways, plain()), (transparent, _file(on_white, "that image on white"))]


def _file(image: Image.Image, name: str, format: str = "PNG", **options: object) -> ImageFile:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return ImageFile(buffer.getvalue(), name)
