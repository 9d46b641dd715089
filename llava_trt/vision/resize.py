"""Pad, resize and crop, with transformers' pixels and a bound on the memory that a long thin image can take."""

from PIL import Image

from llava_trt.errors import UserError

Size = tuple[int, int]
Colour = tuple[int, int, int]

# An image may grow to this many pixels, or to twice its own, on its way to a square.
MAX_CANVAS = 2**27
# The time to pad a tall image grows with the square of its height.
MAX_PADDED_HEIGHT = 2**15
_BAND_PIXELS = 2**22


def resize_padded(image: Image.Image, fill: Colour, side: int, resample: int) -> Image.Image:
    """Centre the image on a square of `fill`, and resize that to `side`.

    A panorama's square would take gigabytes. Pillow resizes each row and then each column, so a band of rows at a time
    gives the same pixels.
    """
    longest = max(image.size)
    if image.height > MAX_PADDED_HEIGHT:
        raise UserError(
            f"An image of {image.width} x {image.height} pixels is too tall to pad to a square. "
            f"Crop or shrink it to a height of {MAX_PADDED_HEIGHT}."
        )
    _check_canvas(image, (side, longest))
    left, top = (longest - image.width) // 2, (longest - image.height) // 2
    narrowed, rows = Image.new("RGB", (side, longest), fill), max(_BAND_PIXELS // longest, 1)
    for start in range(0, image.height, rows):
        band = _placed(image, (longest, min(rows, image.height - start)), (left, -start), fill)
        narrowed.paste(band.resize((side, band.height), resample), (0, top + start))
    return narrowed.resize((side, side), resample)


def pad_to_square(image: Image.Image, fill: Colour) -> Image.Image:
    side = max(image.size)
    _check_canvas(image, (side, side))
    return _placed(image, (side, side), ((side - image.width) // 2, (side - image.height) // 2), fill)


def resize_cropped(image: Image.Image, size: Size, crop: int, resample: int) -> Image.Image:
    """Resize to `size`, and keep the central square of side `crop`."""
    _check_canvas(image, size)
    return crop_centre(image.resize(size, resample), crop)


def crop_centre(image: Image.Image, side: int) -> Image.Image:
    """A side that is too short is padded with black. `Image.crop` would apply Pillow's pixel limit on top of ours."""
    return _placed(image, (side, side), (-((image.width - side) // 2), -((image.height - side) // 2)), (0, 0, 0))


def _placed(image: Image.Image, size: Size, corner: tuple[int, int], fill: Colour) -> Image.Image:
    canvas = Image.new("RGB", size, fill)
    canvas.paste(image, corner)
    return canvas


def _check_canvas(image: Image.Image, size: Size) -> None:
    if size[0] * size[1] > max(MAX_CANVAS, 2 * image.width * image.height):
        raise UserError(
            f"An image of {image.width} x {image.height} pixels is too long and thin for this model: making it square "
            f"would take over {MAX_CANVAS // 10**6} megapixels. Crop it."
        )
