"""The demo's pictures, and a question with a known answer on each."""

import base64
import csv
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageDraw

from llava_trt.errors import UserError
from llava_trt.storage import atomic_file, write_text

QUESTIONS_FILE = "questions.tsv"
MARKER_FILE = ".llava-trt-demo"
LETTERS = "ABCD"
SIZE = (448, 448)


@dataclass(frozen=True)
class Picture:
    file_name: str
    draw: Callable[[ImageDraw.ImageDraw], None]
    question: str
    options: tuple[str, str, str, str]
    answer: str
    category: str

    def png(self) -> bytes:
        image, file = Image.new("RGB", SIZE, "white"), io.BytesIO()
        self.draw(ImageDraw.Draw(image))
        image.save(file, "PNG")
        return file.getvalue()


def _circle(draw: ImageDraw.ImageDraw) -> None:
    draw.circle((224, 224), 140, fill="red")


def _squares(draw: ImageDraw.ImageDraw) -> None:
    for left in (34, 174, 314):
        draw.rectangle((left, 174, left + 100, 274), fill="blue")


def _house(draw: ImageDraw.ImageDraw) -> None:
    draw.rectangle((0, 0, 448, 340), fill="skyblue")
    draw.rectangle((0, 340, 448, 448), fill="forestgreen")
    draw.circle((380, 70), 40, fill="yellow")
    draw.rectangle((110, 210, 310, 370), fill="wheat", outline="black")
    draw.polygon([(85, 210), (210, 105), (335, 210)], fill="firebrick", outline="black")
    draw.rectangle((135, 280, 185, 370), fill="saddlebrown", outline="black")
    draw.rectangle((225, 250, 285, 305), fill="lightblue", outline="black")


PICTURES = (
    Picture("circle.png", _circle, "What color is the circle?", ("blue", "red", "green", "black"), "red", "color"),
    Picture("squares.png", _squares, "How many squares are there?", ("one", "two", "three", "four"), "three", "count"),
    Picture(
        "house.png", _house, "What is in this picture?", ("a car", "a boat", "a dog", "a house"), "a house", "object"
    ),
)
# Closer calls, on which a faulty engine has something to lose.
_HARDER = (
    (1, "How are the squares arranged?", ("in a row", "in a column", "in a circle", "in a pile"), "in a row"),
    (2, "Where is the sun?", ("top left", "top right", "bottom left", "bottom right"), "top right"),
)
QUESTIONS = PICTURES + tuple(
    replace(PICTURES[number], question=question, options=options, answer=answer, category="detail")
    for number, question, options, answer in _HARDER
)


def write_pictures(folder: Path) -> None:
    """Write each picture, and all the questions as one file in MMBench's format."""
    _claim(folder)
    table = io.StringIO()
    rows = csv.writer(table, delimiter="\t", lineterminator="\n")
    rows.writerow(["index", "question", *LETTERS, "answer", "category", "image"])
    for index, picture in enumerate(QUESTIONS, 1):
        png, letter = picture.png(), LETTERS[picture.options.index(picture.answer)]
        with atomic_file(folder / picture.file_name) as scratch:
            scratch.write_bytes(png)
        rows.writerow(
            [index, picture.question, *picture.options, letter, picture.category, base64.b64encode(png).decode()]
        )
    write_text(folder / QUESTIONS_FILE, table.getvalue())


def _claim(folder: Path) -> None:
    """The demo overwrites only what an earlier demo wrote."""
    if not (folder / MARKER_FILE).exists():
        for name in (QUESTIONS_FILE, *(picture.file_name for picture in PICTURES)):
            if (folder / name).exists():
                raise UserError(f"The demo would overwrite {folder / name}. Choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER_FILE).touch()
