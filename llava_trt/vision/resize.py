"""Pad, resize and crop, with transformers' pixels and a bound on the memory that a long thin image can take."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from PIL import Image

from llava_trt.errors import UserError

Size = tuple[int, int]
Colour = tuple[int, int, int]

# An image may grow to this many pixels, or to twice its own, on its way to a square.
MAX_CANVAS = 2**27
# The time to pad a tall image grows with the square of its height.
MAX_PADDED_HEIGHT = 2**15
_BAND_PIXELS = 2**22
_PIXELS_WORTH_A_THREAD = 2**18


def resize(image: Image.Image, size: Size, resample: int, threads: int) -> Image.Image:
    """`image.resize`, to the bit, with the rows and then the columns shared among threads."""
    threads = min(threads, max(image.width * image.height, size[0] * size[1]) // _PIXELS_WORTH_A_THREAD)
    if threads < 2 or not _rows_come_first(image.size, size):
        return image.resize(size, resample)
    image.load()  # Once, before the threads.
    narrowed, result = Image.new("RGB", (size[0], image.height)), Image.new("RGB", size)

    def rows(band: tuple[int, int]) -> None:
        part = image.crop((0, band[0], image.width, band[1]))
        narrowed.paste(part.resize((size[0], part.height), resample), (0, band[0]))

    def columns(band: tuple[int, int]) -> None:
        part = narrowed.crop((band[0], 0, band[1], image.height))
        result.paste(part.resize((part.width, size[1]), resample), (band[0], 0))

    with ThreadPoolExecutor(threads) as pool:
        for work, length, across in ((rows, image.height, image.width), (columns, size[0], image.height)):
            step = max(min(-(-length // threads), _BAND_PIXELS // across), 1)
            list(pool.map(work, pairwise([*range(0, length, step), length])))
    return result


def _rows_come_first(before: Size, after: Size) -> bool:
    """Pillow rounds between its passes. 12.2 does a very tall image's columns first, and 13 if they shrink far more."""
    return before[1] <= 100 * before[0] and before[1] - after[1] <= max(2 * (before[0] - after[0]), 0)


def resize_padded(image: Image.Image, fill: Colour, side: int, resample: int) -> Image.Image:
    """Centre the image on a square of `fill`, and resize that to `side`.

    A panorama's square would take gigabytes. Pillow resizes a square's rows and then its columns, so a band of rows at
    a time gives the same pixels.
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


def resize_cropped(image: Image.Image, size: Size, crop: int, resample: int, threads: int = 1) -> Image.Image:
    """Resize to `size`, and keep the central square of side `crop`."""
    _check_canvas(image, size)
    return crop_centre(resize(image, size, resample, threads), crop)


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
