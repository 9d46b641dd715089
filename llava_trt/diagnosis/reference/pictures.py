"""Drawn images that show how a side decodes files."""

import io
from functools import cache

from PIL import ExifTags, Image

from llava_trt.engine.probe_inputs import picture
from llava_trt.vision.pixels import ImageFile

_ROTATED_A_QUARTER_TURN = 6


@cache
def plain() -> ImageFile:
    return ImageFile(picture().tobytes(), "a drawing")


@cache
def flat() -> ImageFile:
    """No way of resizing, cropping or padding can change a square of one colour."""
    return _file(Image.new("RGB", (224, 224), (40, 110, 200)), "a plain blue square")


@cache
def at_size(side: int) -> ImageFile:
    return _file(Image.open(io.BytesIO(plain().data)).resize((side, side)), "a drawing of the tower's own size")


@cache
def compressed() -> tuple[ImageFile, ImageFile]:
    """A JPEG file, and its pixels as Pillow decodes them. JPEG decoders may differ in the last bits."""
    jpeg = _file(Image.open(io.BytesIO(plain().data)), "a JPEG image", "JPEG")
    return jpeg, _file(Image.open(io.BytesIO(jpeg.data)), "that image as Pillow decodes it")


@cache
def disguises() -> list[tuple[ImageFile, ImageFile]]:
    """Pairs of files that show the same picture: one that needs care, and a plain one."""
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
