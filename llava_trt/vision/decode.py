"""An image file -> the upright RGB picture that a viewer would show on a white page."""

import ctypes
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image

from llava_trt.errors import UserError, first_line
from llava_trt.options import MIB
from llava_trt.vision.pixels import ImageFile
from llava_trt.vision.png import split_metadata

# Pillow reads many more, and one of them, EPS, by running Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# Pillow's resampling tables grow with the longest side, however few pixels there are.
MAX_SIDE = 100_000
# What people give in place of those formats, and how each starts.
_OTHER_FORMATS = {
    "a HEIC photo": rb"....ftyp(?!(?:....){0,8}avi[fs])(?:....){0,8}(?:hei[cmsx]|hev[cmsx]|m[is]f1)",
    "a JPEG XL image": rb"\xff\x0a|....JXL ",
    "a JPEG 2000 image": rb"\xff\x4f\xff\x51|....jP  ",
    "a camera's raw file": rb"....ftypcrx |FUJIFILM",
    "a video": rb"....ftyp(?:isom|mp4|qt|M4V)|\x1aE\xdf\xa3",
    "a Photoshop file": rb"8BPS",
    "a PDF document": rb"%PDF",
    "an SVG drawing": rb"(?!.*<html)\W*<(?:[?!].*<)?svg\b",
}

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's libtiff prints its own line about a damaged file, ahead of the error that Pillow raises.
with suppress(AttributeError, OSError):
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)


class _PackedImage(ImageFile):
    """A caller's Pillow image, uncompressed. It never was a file, so the limit on a file's size does not apply."""


def decode_image(file: ImageFile, max_bytes: int, max_pixels: int) -> Image.Image:
    if not isinstance(file, _PackedImage):
        check_file_size(file.name, len(file.data), max_bytes)
    with _readable(file.name):
        try:
            image = _open(file)
            _check_size(file.name, image.size, max_pixels)
            return _upright_rgb(image, file.name)
        except Image.DecompressionBombError:
            raise _over_pillows_limit(file.name, max_pixels) from None


def pack_image(image: Image.Image, name: str) -> ImageFile:
    """A file that decodes to what `image`, saved without loss, would."""
    with _readable(name):
        buffer = io.BytesIO()
        _upright_rgb(image, name).save(buffer, "PPM")
    return _PackedImage(buffer.getvalue(), name)


def check_file_size(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise UserError(
            f"Cannot use {name}: the file is over the limit of {max_bytes / MIB:g} MiB. "
            "Shrink it, or raise --max-image-mib."
        )


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on a damaged file.
        raise UserError(f"Cannot read {name}: it is damaged ({first_line(error)}). Save or copy it again.") from None


def _open(file: ImageFile) -> Image.Image:
    """Only the header is read. `Image.open` would apply Pillow's pixel limit, which is one for the whole process."""
    usable = ", ".join(FORMATS)
    for kind, start in _OTHER_FORMATS.items():
        if re.match(start, file.data[:512], re.DOTALL):
            raise UserError(f"Cannot read {file.name}: it is {kind}. Convert it to one of {usable}.")
    Image.init()
    for reader, recognises in (Image.OPEN[name] for name in FORMATS):
        if recognises and recognises(file.data[:16]):
            data, info = split_metadata(file.data)
            image = reader(io.BytesIO(data), "")
            image.info.update(info.items())
            return image
    raise UserError(f"Cannot read {file.name}: it is damaged, or not an image in a known format. Use one of {usable}.")


def _check_size(name: str, size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    problem = f"Cannot use {name}: at {width}x{height} pixels,"
    if width * height > max_pixels:
        raise UserError(f"{problem} {_over_our_limit(max_pixels)}")
    if max(size) > MAX_SIDE:
        raise UserError(f"{problem} it has a side over the limit of {MAX_SIDE}. Shrink or crop it.")


def _over_our_limit(max_pixels: int) -> str:
    return f"it is over the limit of {max_pixels / 1e6:g} megapixels. Shrink it, or raise --max-image-megapixels."


def _over_pillows_limit(name: str, max_pixels: int) -> UserError:
    """Pillow's readers of these three formats apply its limit themselves."""
    theirs = 2 * (Image.MAX_IMAGE_PIXELS or 0)
    if max_pixels <= theirs:
        return UserError(f"Cannot use {name}: {_over_our_limit(max_pixels)}")
    return UserError(
        f"Cannot use {name}: Pillow reads a TIFF, WebP or GIF file only up to {theirs / 1e6:.3g} megapixels. "
        "Shrink it, or save it as PNG or JPEG."
    )


def _upright_rgb(image: Image.Image, name: str) -> Image.Image:
    image.load()
    turn = _upright_turn(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image, name)
    if image.has_transparency_data:
        colours = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours)
    image = image.convert("RGB") if turn is None else image.convert("RGB").transpose(turn)
    # Otherwise a later reader of the metadata would turn the picture again.
    image.info = {}
    return image


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also rewrites the metadata, which fails on some cameras' files."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture whose metadata is damaged as it is stored.
        return None


def _eight_bit(image: Image.Image, name: str) -> Image.Image:
    """Scale deep greyscale, which Pillow would clip. Like Pillow with deep colour, keep the high byte."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        grey = values >> (bits - 8)
    elif not 0 <= low <= high <= 65535:
        raise UserError(
            f"Cannot use {name}: its values run from {low:g} to {high:g}, so black and white are ambiguous. "
            "Save it with 8 or 16 bits."
        )
    else:
        # 32-bit samples state no white level, so take the smallest usual one that holds them.
        white = 1 if high <= 1 and image.mode == "F" else 255 if high <= 255 else 65535
        grey = np.rint(values.astype(np.float32) * (255 / white))
    grey = grey.astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
