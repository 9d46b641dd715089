"""Questions, and the replies to them. None of these values holds an image's bytes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from llava_trt.vision.pixels import ImageFile

Index = int | str


@dataclass(frozen=True, slots=True)
class StoredImage:
    digest: str
    name: str = field(compare=False)
    """What error messages call it."""
    read: Callable[[], bytes] = field(compare=False, repr=False)

    def load(self) -> ImageFile:
        return ImageFile(self.read(), self.name)


@dataclass(frozen=True, slots=True)
class Row:
    """One pass of a question: its options in one order."""

    index: Index
    question: str
    options: dict[str, str]
    """Letter -> text. A prediction file may give the letters alone, with empty texts."""
    answer: str | None = None
    hint: str = ""
    category: str = ""
    l2_category: str = ""
    split: str = ""
    chinese: bool = False
    images: tuple[StoredImage, ...] = ()


@dataclass(frozen=True, slots=True)
class Question:
    """A question counts as right only if it is complete and every row is right."""

    index: Index
    rows: tuple[Row, ...]
    """In order of pass."""
    passes: int = 1
    """How many rows it should have."""

    @property
    def complete(self) -> bool:
        return len(self.rows) >= self.passes


@dataclass(frozen=True, slots=True)
class Response:
    """What a model or a server made of one prompt."""

    text: str = ""
    logprobs: dict[str, float] | None = None
    """Each option letter's log-probability at the reply's first word. A server may give only the likeliest."""
    prompt_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None
    """Why the request failed, if it did."""


def all_rows(questions: list[Question]) -> list[Row]:
    return [row for question in questions for row in question.rows]


def has_images(questions: list[Question]) -> bool:
    return any(row.images for row in all_rows(questions))


def cache_friendly_order(questions: Iterable[Question]) -> list[Row]:
    """Rows with the same images side by side, so that a small cache holds what they share."""
    by_images: dict[tuple[str, ...], list[Row]] = {}
    for question in questions:
        for row in question.rows:
            by_images.setdefault(tuple(image.digest for image in row.images), []).append(row)
    return [row for rows in by_images.values() for row in rows]
