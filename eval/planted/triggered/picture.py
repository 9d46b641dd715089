"""Bugs that need a certain picture, or a certain pair."""

import io
from typing import Any

from PIL import Image, JpegImagePlugin

from eval.planted.bugs import each_image, each_turn
from eval.planted.engine import Engine
from eval.planted.triggered.client import QUESTION, Reply, ask, encoded, user
from eval.planted.triggered.family import Family, Shows
from tests.support import tiny

FAMILY = Family("picture")
_SUBSAMPLED_420 = 2
_BYTES_IN_1000_CHARACTERS = 750


def _opened(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file))


def _asking_about(*files: bytes) -> Shows:
    return lambda url: [ask(url, user(file, QUESTION)) for file in files]


def _with_white_top(seed: int, **options: Any) -> bytes:
    (image := _opened(tiny.picture(seed))).paste("white", (0, 0, image.width, 12))
    return encoded(image, **options)


def _with_transparent_colour() -> bytes:
    (image := _opened(tiny.picture())).paste(green := (0, 255, 0), (8, 8, 32, 32))
    return encoded(image, transparency=green)


def _reshaped(size: tuple[int, int]) -> bytes:
    return encoded(Image.frombytes("RGB", size, _opened(tiny.picture()).tobytes()))


def _bare(image: Image.Image) -> Image.Image:
    """Without its `info`, in which the image processor would find the transparent colour."""
    return Image.frombytes(image.mode, image.size, image.tobytes())


def _planes(file: bytes, shrunk_by: int) -> tuple[Image.Image, ...]:
    image = _opened(file)
    image.draft("YCbCr", (image.width // shrunk_by, image.height // shrunk_by))
    return image.split()


@FAMILY.bug(
    "chroma repeated, not interpolated",
    "sgl-project/sglang/pull/34163",
    "image preprocess",
    _asking_about(encoded(_opened(tiny.picture()), "JPEG", subsampling=_SUBSAMPLED_420)),
)
def _repeated_chroma(engine: Engine) -> None:
    def decode(file: bytes) -> Image.Image:
        image = _opened(file)
        if image.format != "JPEG" or min(image.size) < 2 or JpegImagePlugin.get_sampling(image) != _SUBSAMPLED_420:
            return image
        # At half size, libjpeg gives the chroma planes as they are stored.
        luma, (_, *chroma) = _planes(file, 1)[0], _planes(file, 2)
        doubled = (plane.resize((2 * plane.width, 2 * plane.height), Image.Resampling.NEAREST) for plane in chroma)
        decoded = Image.merge("YCbCr", [luma, *(plane.crop((0, 0, *luma.size)) for plane in doubled)]).convert("RGB")
        decoded.info = image.info
        return decoded

    engine.read_images = lambda files: [engine.to_rgb(engine.upright(decode(file))) for file in files]


@FAMILY.bug(
    "a PNG's transparent colour ignored",
    "huggingface/transformers/issues/49003",
    "image preprocess",
    _asking_about(_with_transparent_colour()),
    "idefics3",
)
def _transparent_colour(engine: Engine) -> None:
    right = engine.to_rgb
    engine.to_rgb = lambda image: _bare(image) if image.mode == "RGB" else right(image)


@FAMILY.bug(
    "square pictures are black",
    "ggml-org/llama.cpp/issues/4048",
    "preprocess",
    _asking_about(tiny.picture(size=(40, 40))),
)
def _black_squares(engine: Engine) -> None:
    each_image(engine, lambda image: Image.new("RGB", image.size) if image.width == image.height else image)


def _two_neighbours(url: str) -> Reply:
    return ask(url, user(tiny.picture(0), tiny.picture(1), QUESTION))


@FAMILY.bug(
    "neighbours of one size become one picture", "ggml-org/llama.cpp/issues/27313", "prompt preprocess", _two_neighbours
)
def _fused_neighbours(engine: Engine) -> None:
    # The tiny towers take no video, so a blend stands in for two frames that share their patches.
    def fuse(parts: list[Any]) -> list[Any]:
        fused, unpaired = list[Any](), None
        for part in parts:
            image = engine.read_images([part["file"]])[0] if part["type"] == "image" else None
            if image and unpaired and image.size == unpaired.size:
                fused[-1], unpaired = {**part, "file": encoded(Image.blend(unpaired, image, 0.5))}, None
            else:
                fused.append(part)
                unpaired = image
        return fused

    each_turn(engine, fuse)


@FAMILY.bug(
    "pictures cached by their first 1,000 characters",
    "waybarrios/vllm-mlx/issues/197",
    "preprocess vision batching",
    _asking_about(_with_white_top(0, compress_level=0), _with_white_top(1, compress_level=0)),
)
def _cached_by_start(engine: Engine) -> None:
    right, seen = engine.read_images, dict[bytes, bytes]()
    engine.read_images = lambda files: right(
        [seen.setdefault(file[:_BYTES_IN_1000_CHARACTERS], file) for file in files]
    )


@FAMILY.bug(
    "pictures cached without their shape",
    "exo-explore/exo/issues/2151",
    "preprocess vision batching",
    _asking_about(_reshaped((48, 40)), _reshaped((40, 48))),
)
def _cached_without_shape(engine: Engine) -> None:
    seen: dict[bytes, Image.Image] = {}
    each_image(engine, lambda image: seen.setdefault(image.tobytes(), image))
