"""Pad, resize and crop, with transformers' pixels and a bound on the memory that a long thin image can take."""

from concurrent import futures
from contextlib import suppress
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
_MOST_THREADS = 4  # More would mean thinner bands, and Pillow works out its filter anew for each.
_BLACK = (0, 0, 0)


def resize(image: Image.Image, size: Size, resample: int, threads: int) -> Image.Image:
    """`image.resize`, to the bit, with the rows and then the columns shared among threads."""
    pixels = max(image.width * image.height, size[0] * size[1])
    threads = min(threads, _MOST_THREADS, pixels // _PIXELS_WORTH_A_THREAD)
    if threads > 1 and _rows_come_first(image.size, size):
        with suppress(RuntimeError):  # Python starts no pool once the main thread has ended.
            return _resize_in_bands(image, size, resample, threads)
    return image.resize(size, resample)


def _resize_in_bands(image: Image.Image, size: Size, resample: int, threads: int) -> Image.Image:
    image.load()  # Once, before the threads.
    narrowed, result = Image.new("RGB", (size[0], image.height)), Image.new("RGB", size)

    def rows(band: tuple[int, int]) -> None:
        part = _placed(image, (image.width, band[1] - band[0]), (0, -band[0]), _BLACK)
        narrowed.paste(part.resize((size[0], part.height), resample), (0, band[0]))

    def columns(band: tuple[int, int]) -> None:
        part = _placed(narrowed, (band[1] - band[0], image.height), (-band[0], 0), _BLACK)
        result.paste(part.resize((part.width, size[1]), resample), (band[0], 0))

    passes = (rows, image.height, max(image.width, size[0])), (columns, size[0], max(image.height, size[1]))
    with futures.ThreadPoolExecutor(threads) as pool:
        for work, length, across in passes:
            step = -(-min(length, max(_BAND_PIXELS // across, 1)) // threads)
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
    return _placed(image, (side, side), (-((image.width - side) // 2), -((image.height - side) // 2)), _BLACK)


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
