"""Drawn questions for the planted bugs, with the kinds of picture that some bugs need in order to show."""

import base64
import csv
import io
import json
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw

ROWS = 16
SIZES = ((200, 150), (90, 160), (260, 120), (60, 48))
QUESTIONS = ("what is in this picture", "describe the image", "what is this", "is this a cat", "the answer is what")
OPTIONS = ("the cat", "a dog", "this image", "picture")


def write_questions(path: Path, pictures: str = "plain") -> Path:
    """Every second row has `pictures`: plain, turned (by EXIF), transparent or two."""
    with path.open("w", newline="") as file:
        rows = csv.writer(file, delimiter="\t")
        rows.writerow(["index", "question", *"ABCD", "answer", "image"])
        for index in range(ROWS):
            files = [base64.b64encode(data).decode() for data in _files(index, pictures if index % 2 else "plain")]
            options = np.roll(OPTIONS, index // 3)
            cell = json.dumps(files) if files[1:] else files[0]
            rows.writerow([index + 1, QUESTIONS[index % len(QUESTIONS)], *options, "ABCD"[index % 4], cell])
    return path


def _files(index: int, kind: str) -> list[bytes]:
    image, exif = _drawing(index), Image.Exif()
    if kind == "turned":
        exif[ExifTags.Base.Orientation] = (6, 8, 3)[index % 3]
    if kind == "transparent":
        image.putalpha(Image.radial_gradient("L").resize(image.size).point(lambda value: 400 - 2 * value))
    image.save(file := io.BytesIO(), "JPEG" if kind == "turned" else "PNG", exif=exif)
    return [file.getvalue(), *(_files(index + ROWS + 2, "plain") if kind == "two" else [])]


def _drawing(seed: int) -> Image.Image:
    """Sharp edges on a smooth ground, so that resize filters differ on it."""
    draws, size = np.random.default_rng(seed), SIZES[seed // 2 % len(SIZES)]
    image = Image.fromarray(draws.integers(0, 256, (5, 5, 3), dtype=np.uint8)).resize(size)
    for _ in range(12):
        ends, colour = (draws.random((2, 2)) * size).ravel().tolist(), tuple(draws.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).line(ends, colour, int(draws.integers(1, 8)))
    return image
