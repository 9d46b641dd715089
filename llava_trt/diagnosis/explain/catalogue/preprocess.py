"""Between the picture and the tower's pixel values."""

from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image, ImageOps

from llava_trt.diagnosis.explain.catalogue.image import has_images
from llava_trt.diagnosis.explain.changes import Parameters, Scene, entry, grid
from llava_trt.diagnosis.explain.plain import Run

_STATISTICS = [
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP's
    ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
]
_FILTER_FIX = "Resize with the filter that `resample` names in preprocessor_config.json, and with antialiasing."
_SHAPE_FIX = "Fit images as the checkpoint's image processor does: see do_pad, do_center_crop and size in its config."


@entry(
    "resize-filter",
    "preprocess",
    "detail",
    "resizes images by {mode} interpolation with no antialiasing, as OpenCV and torch do",
    _FILTER_FIX,
    grid(has_images, mode=["bilinear", "bicubic", "nearest", "area"]),
)
def skip_antialiasing(run: Run, mode: str) -> None:
    right = run.image_processor.resize

    def resize(image: Any, *arguments: Any, **keywords: Any) -> Any:
        like, planes = right(image, *arguments, **keywords), torch.tensor(image).float()
        resized = torch.nn.functional.interpolate(planes.reshape(-1, *planes.shape[-3:]), like.shape[-2:], mode=mode)
        resized = resized.reshape(like.shape).round().clamp(0, 255).byte()
        return resized if torch.is_tensor(like) else resized.numpy()

    run.set(run.image_processor, "resize", resize)


@entry(
    "resize-geometry",
    "preprocess",
    "shape",
    lambda resample: f"stretches each image straight to the tower's square, with the {resample.lower()} filter",
    _SHAPE_FIX,
    grid(has_images, resample=["BICUBIC", "BILINEAR", "LANCZOS"]),
)
def stretch(run: Run, resample: str) -> None:
    side = run.model.config.vision_config.image_size
    run.each_image(lambda image: image.resize((side, side), Image.Resampling[resample]))
    run.set(run.image_processor, "do_resize", False)


@entry("resize-geometry", "preprocess", "shape", "crops each image to its centre", _SHAPE_FIX, grid(has_images))
def crop(run: Run) -> None:
    if getattr(run.image_processor, "do_center_crop", False):
        run.set(run.image_processor, "do_pad", False)
    else:
        run.each_image(lambda image: ImageOps.fit(image, (min(image.size), min(image.size))))


@entry(
    "resize-geometry",
    "preprocess",
    "shape",
    "crops each image at its {end}, and not at its centre",
    _SHAPE_FIX,
    grid(has_images, end=["start", "end"]),
)
def crop_at_one_end(run: Run, end: str) -> None:
    def cropped(image: Any, size: Any, *_: Any, **__: Any) -> Any:
        if end == "start":
            return image[..., : size["height"], : size["width"]]
        return image[..., -size["height"] :, -size["width"] :]

    run.set(run.image_processor, "center_crop", cropped)


@entry(
    "resize-geometry",
    "preprocess",
    "shape",
    lambda how, **_: f"brings each side of an image to a whole number of patches by {how}",
    "Round each side to the nearest multiple of the merged patch, as smart_resize does, and resize to that.",
    grid(
        lambda scene: scene.files and hasattr(scene.run.image_processor, "merge_size"),
        how=["rounding down", "rounding up", "cropping", "padding"],
    ),
)
def round_sides(run: Run, how: str) -> None:
    cell = run.image_processor.patch_size * run.image_processor.merge_size

    def fitted(image: Image.Image) -> Image.Image:
        width, height = (
            max((side + (cell - 1) * (how in ("rounding up", "padding"))) // cell, 1) * cell for side in image.size
        )
        if how.startswith("rounding"):
            return image.resize((width, height), run.image_processor.resample)
        return image.crop((0, 0, width, height))

    run.each_image(fitted)


def _paddings(scene: Scene) -> Iterator[Parameters]:
    if scene.files:
        mean = tuple(int(255 * value) for value in scene.run.image_processor.image_mean)
        for colour in dict.fromkeys([mean, (0, 0, 0), (255, 255, 255), (127, 127, 127), (128, 128, 128)]):
            yield from ({"colour": colour, "centred": centred} for centred in (True, False))


@entry(
    "resize-geometry",
    "preprocess",
    "shape",
    lambda colour, centred: f"pads each image to a square with the colour {colour}" + ", at one end" * (not centred),
    _SHAPE_FIX,
    _paddings,
)
def pad(run: Run, colour: tuple[int, int, int], centred: bool) -> None:
    def padded(image: Image.Image) -> Image.Image:
        side = max(image.size)
        square = Image.new("RGB", (side, side), colour)
        square.paste(image, ((side - image.width) // 2 * centred, (side - image.height) // 2 * centred))
        return square

    run.each_image(padded)


def _statistics(scene: Scene) -> list[Parameters]:
    if not scene.files:
        return []
    mean, std = (tuple(map(float, getattr(scene.run.image_processor, name))) for name in ("image_mean", "image_std"))
    pairs = [*_STATISTICS, (mean, (1.0, 1.0, 1.0)), ((0.0, 0.0, 0.0), std), (std, mean), (mean[::-1], std[::-1])]
    pairs += [(mean[at : at + 1] * 3, std[at : at + 1] * 3) for at in range(3)]
    return [{"mean": mean, "std": std} for mean, std in dict.fromkeys([*pairs, (mean, std)])]


@entry(
    "normalisation",
    "preprocess",
    "flat",
    "normalises pixels with the mean {mean} and the deviation {std}",
    "Use image_mean and image_std from the checkpoint's preprocessor_config.json.",
    _statistics,
    fit="mean std",
)
def normalise(run: Run, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
    if getattr(run.image_processor, "do_pad", False) and hasattr(run.image_processor, "pad_to_square"):
        right, colour = run.image_processor.pad_to_square, tuple(int(255 * x) for x in run.image_processor.image_mean)
        run.set(run.image_processor, "pad_to_square", lambda image, *_, **__: right(image, colour))
    run.set(run.image_processor, "image_mean", mean)
    run.set(run.image_processor, "image_std", std)
