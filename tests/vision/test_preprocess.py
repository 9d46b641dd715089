import subprocess
import sys

import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from llava_trt.checkpoint.description import GridTiles, SingleTile
from llava_trt.checkpoint.processors import describe_preprocessing
from llava_trt.errors import UserError
from llava_trt.vision import resize
from llava_trt.vision.preprocess import preprocess

CROP = {"crop_size": {"height": 32, "width": 32}}
SINGLE = {
    "clip": ("CLIP", {"size": {"shortest_edge": 32}, **CROP}, SingleTile(shortest_edge=32, crop=32)),
    "wider": ("CLIP", {"size": {"shortest_edge": 37}, "resample": 1, **CROP}, SingleTile(shortest_edge=37, crop=32)),
    "narrow": ("CLIP", {"size": {"shortest_edge": 27}, "resample": 2, **CROP}, SingleTile(shortest_edge=27, crop=32)),
    "siglip": ("Siglip", {"size": {"height": 32, "width": 32}}, SingleTile(exact_size=32)),
    "padded": (
        "Llava",
        {"size": {"shortest_edge": 32}, "do_pad": True, **CROP},
        SingleTile(pad_to_square=(122, 116, 104), shortest_edge=32, crop=32),
    ),
}
SIDES = st.integers(1, 8) | st.integers(1, 300)
examples = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def noise(width, height):
    return Image.fromarray(np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), dtype=np.uint8))


def single(name):
    family, options, geometry = SINGLE[name]
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**options)
    return processor, describe_preprocessing(processor.to_dict(), geometry)


def assert_equal_pixels(ours, theirs):
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=0, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", SINGLE)
@examples
@given(width=SIDES, height=SIDES)
@example(width=32, height=32)
@example(width=3, height=700)
def test_a_single_tile_equals_transformers(name, width, height):
    processor, described = single(name)
    image = noise(width, height)
    assert_equal_pixels(preprocess(described, True, image).values, processor(image)["pixel_values"])


@examples
@given(short=st.integers(1, 60), long=st.integers(40, 900), tall=st.booleans())
def test_padding_a_band_at_a_time_equals_transformers(short, long, tall):
    processor, described = single("padded")
    image = noise(short, long) if tall else noise(long, short)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resize, "_BAND_PIXELS", 5000)
        assert_equal_pixels(preprocess(described, True, image).values, processor(image)["pixel_values"])


@settings(examples, max_examples=300)
@given(sides=st.tuples(SIDES, SIDES, SIDES, SIDES), resample=st.integers(0, 5), threads=st.integers(2, 9))
@example(sides=(2, 300, 1, 299), resample=3, threads=2)
def test_resizing_on_several_threads_gives_pillows_own_pixels(sides, resample, threads):
    image, size = noise(*sides[:2]), sides[2:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resize, "_PIXELS_WORTH_A_THREAD", 1)
        patch.setattr(resize, "_BAND_PIXELS", 5000)
        assert resize.resize(image, size, resample, threads) == image.resize(size, resample)


def test_resizing_on_several_threads_ignores_pillows_limit_on_files(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    image = noise(1000, 800)
    assert resize.resize(image, (90, 90), 3, 2) == image.resize((90, 90), 3)


def test_a_thread_that_outlives_the_main_one_can_resize():
    program = """
import threading
def late():
    threading.main_thread().join()
    from PIL import Image
    from llava_trt.vision.resize import resize
    print(resize(Image.new("RGB", (1000, 800), "red"), (90, 90), 3, 2).getcolors())
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[(8100, (255, 0, 0))]"


def at_336(pad):
    geometry = SingleTile(pad_to_square=pad, shortest_edge=336, crop=336)
    return single("clip")[1].model_copy(update={"geometry": geometry})


@pytest.mark.parametrize("size", [(16_000, 900), (400, 12_000)])
@pytest.mark.parametrize("pad", [None, (1, 2, 3)])
def test_a_panorama_or_a_long_screenshot_makes_no_huge_canvas(size, pad, monkeypatch):
    image = Image.new("RGB", size, "white")

    def bounded(function):
        def call(first, size, *rest):
            assert size[0] * size[1] <= 336 * 16_000
            return function(first, size, *rest)

        return call

    monkeypatch.setattr(Image, "new", bounded(Image.new))
    monkeypatch.setattr(Image.Image, "resize", bounded(Image.Image.resize))
    values = preprocess(at_336(pad), True, image).values
    assert (values.shape, values[0, 0, 168, 168] > 1.9, values[0, 0, 0, 0] > 1.9) == ((1, 3, 336, 336), True, not pad)


@pytest.mark.parametrize(("size", "pad"), [((1, 100_000), None), ((100_000, 1), None), ((1, 100_000), (1, 2, 3))])
def test_a_thin_strip_is_refused(size, pad):
    with pytest.raises(UserError, match=r"is too (tall|long).*Crop"):
        preprocess(at_336(pad), True, noise(*size))


@pytest.mark.parametrize(("longest_edge", "tiling"), [(96, True), (96, False), (75, True), (32, True), (None, True)])
@examples
@given(width=SIDES, height=SIDES)
@example(width=1, height=20000)
@example(width=96, height=96)
def test_grid_tiles_equal_transformers(longest_edge, tiling, width, height):
    processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": longest_edge or 96}, max_image_size={"longest_edge": 32}, do_resize=bool(longest_edge)
    )
    described = describe_preprocessing(processor.to_dict(), GridTiles(longest_edge=longest_edge, tile=32, split=True))
    image = noise(width, height)
    ours = preprocess(described, tiling, image)
    theirs = processor([[image]], do_image_splitting=tiling, return_row_col_info=True)
    assert_equal_pixels(ours.values, theirs["pixel_values"][0])
    assert (ours.layout.rows, ours.layout.columns) == (theirs["rows"][0][0], theirs["cols"][0][0])
    assert (ours.layout.width, ours.layout.height) == (width, height)
