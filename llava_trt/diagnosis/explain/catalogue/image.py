"""Between the file and the picture that the image processor gets."""

import io
import itertools

from PIL import ExifTags, Image

from llava_trt.diagnosis.explain.changes import Scene, entry, grid
from llava_trt.diagnosis.explain.plain import Run


def has_images(scene: Scene) -> bool:
    return bool(scene.files)


def _opened(scene: Scene) -> list[Image.Image]:
    return [scene.run.open(file) for file in scene.files]


@entry(
    "exif-ignored",
    "image",
    "file",
    "ignores the rotation in a photo's EXIF data",
    "Turn each image upright when it is read, with ImageOps.exif_transpose, or before it is sent.",
    grid(lambda scene: any(image.getexif().get(ExifTags.Base.Orientation, 1) != 1 for image in _opened(scene))),
)
def ignore_exif(run: Run) -> None:
    run.set(run, "upright", lambda image: image)


@entry(
    "alpha-background",
    "image",
    "file",
    lambda ground: f"lays transparent images on {ground}" if ground else "drops the alpha channel of an image",
    "Lay transparent images on white, in the engine or before they are sent.",
    grid(
        lambda scene: any(image.has_transparency_data for image in _opened(scene)),
        ground=["", "black", "gray", "#7f7f7f", "#7a7468"],
    ),
)
def change_ground(run: Run, ground: str) -> None:
    run.set(run, "ground", ground)


@entry(
    "channel-order",
    "image preprocess",
    "flat",
    lambda late: "swaps red and blue" + " after normalising" * late,
    "Give the image processor RGB. OpenCV reads BGR, so convert with cv2.COLOR_BGR2RGB.",
    grid(has_images, late=[False, True]),
)
def swap_channels(run: Run, late: bool) -> None:
    if late:
        run.after("tensors", lambda all: all | {name: all[name].flip(-3) for name in all if name == "pixel_values"})
    else:
        run.each_image(lambda image: Image.merge("RGB", image.split()[::-1]))


@entry(
    "colours",
    "image preprocess",
    "flat",
    "turns each picture's colours {how}",
    "Hand the image processor the sRGB values that the file holds, from 0 to 255.",
    grid(
        has_images,
        how=[
            "into linear light",
            "from linear light",
            "to grey",
            "to their negative",
            "to video's range",
            "from video's range",
        ],
    ),
    tier=1,
)
def change_colours(run: Run, how: str) -> None:
    def curve(value: float) -> float:
        return {
            "into linear light": value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4,
            "from linear light": value * 12.92 if value <= 0.0031308 else 1.055 * value ** (1 / 2.4) - 0.055,
            "to their negative": 1 - value,
            "to video's range": (16 + 219 * value) / 255,
            "from video's range": (255 * value - 16) / 219,
        }.get(how, value)

    table = [min(max(round(255 * curve(level / 255)), 0), 255) for level in range(256)] * 3
    run.each_image(lambda image: image.convert("L").convert("RGB") if how == "to grey" else image.point(table))


@entry(
    "recompression",
    "image",
    "detail",
    "saves each image again as a JPEG of quality {quality}",
    "Pass images on as they came, or as PNG. Look at any gateway or client library on the way.",
    grid(has_images, quality=[75, 85, 95, 90, 80, 70, 60, 50, 30]),
    fit="quality",
)
def recompress(run: Run, quality: int) -> None:
    def again(image: Image.Image) -> Image.Image:
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file).convert("RGB")

    run.each_image(again)


@entry(
    "size-cap",
    "image preprocess",
    "shape",
    "first shrinks each image to at most {side} pixels a side",
    "Remove the size limit before the image processor, or raise it above your images' sizes.",
    grid(
        has_images,
        side=[64, 96, 128, 192, 224, 256, 336, 384, 448, 512, 640, 768, 1024, 1280, 1536, 2048],
        resample=["BICUBIC", "LANCZOS"],
    ),
    fit="side",
)
def cap_size(run: Run, side: int, resample: str) -> None:
    def shrunk(image: Image.Image) -> Image.Image:
        image.thumbnail((side, side), Image.Resampling[resample])
        return image

    run.each_image(shrunk)


@entry(
    "images-reordered",
    "image",
    "file",
    "puts a request's images in another order: {order}",
    "Keep the images in the order of their placeholders.",
    grid(lambda scene: scene.files[1:], order=["reversed", "the first one last", "the last one first"]),
)
def reorder_images(run: Run, order: str) -> None:
    cut = 1 if order == "the first one last" else -1
    run.after("images", lambda images: images[::-1] if order == "reversed" else images[cut:] + images[:cut])


@entry(
    "image-dropped",
    "image prompt",
    "flat",
    lambda kept: f"keeps only the {kept} image of a turn" if kept else "leaves the images out",
    "Check that the engine was started with its vision tower, and raise its limit on images in a prompt.",
    grid(has_images, kept=["", "first", "last"]),
)
def drop_images(run: Run, kept: str) -> None:
    def thinned(parts: list[str | bytes]) -> list[str | bytes]:
        places = [at for at, part in enumerate(parts) if isinstance(part, bytes)]
        keep = {"": [], "first": places[:1], "last": places[-1:]}[kept]
        return [part for at, part in enumerate(parts) if at in keep or at not in places]

    run.each_turn(lambda parts: thinned(list(parts)))


@entry(
    "stale-image",
    "image batching",
    "file",
    lambda by_size, nth: "answers about an earlier request's image" + " of the same size" * by_size,
    "Key the image cache by a digest of the pixels, or turn it off.",
    grid(has_images, by_size=[True, False], nth=range(8)),
)
def reuse_image(run: Run, by_size: bool, nth: int) -> None:
    """Requests are sent several at once, so any of the first few may have come first."""
    read = run.open

    def stale(file: bytes) -> Image.Image:
        image = read(file)
        alike = (old for old in map(read, run.earlier) if old.size == image.size or not by_size)
        return next(itertools.islice(alike, nth, None), image)

    run.set(run, "open", stale)
