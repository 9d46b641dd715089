"""Requests of our own, in an order in which each can show only a few more kinds of bug than the one before."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

from PIL import Image

from llava_trt.diagnosis.bugs.entries import Level
from llava_trt.diagnosis.reference import pictures
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.requests.cases import Case, prompt_case
from llava_trt.vision.pixels import ImageFile

NEW_TOKENS = 12
TWINS = 3
"""Version 0 of a probe is for the search. Each proof takes this many of the others."""
_OPENINGS = ("", "Use whole sentences. ", "Take your time. ", "I am curious. ")
_QUESTIONS = (
    "Describe the picture, and then describe the picture again.",
    "What is the colour? Say what the colour is three times.",
    "Name the shapes, one by one.",
    "Which comes first, and which comes after it?",
)
_COLOURS = ((200, 60, 30), (20, 90, 210), (150, 220, 40), (90, 30, 160))
_FILLER = "Rivers run to the sea, trains stop at stations, and bakers rise early in the morning. "


@dataclass(frozen=True, eq=False)
class Probe:
    level: Level
    picture: Callable[[int], ImageFile] | None = None
    padding: int = 0
    frame: Conversation | None = None
    """A user's request, whose other turns are kept."""

    def case(self, version: int) -> Case:
        images = (self.picture(version),) if self.picture else ()
        opening, question = divmod(version, len(_QUESTIONS))
        message = Message("user", (*images, _FILLER * self.padding + _OPENINGS[opening] + _QUESTIONS[question]))
        if self.frame is None:
            return prompt_case(Conversation((message,)), "probe", NEW_TOKENS)
        turns = tuple(message if turn.role == "user" else turn for turn in self.frame.messages)
        return prompt_case(replace(self.frame, messages=turns), "probe", NEW_TOKENS)


WORDS = [Probe("words"), Probe("words", padding=4)]
_DISGUISES = [Probe("file", lambda _, at=at: pictures.disguises()[at][0]) for at in range(2)]  # type: ignore[misc]
SAME_SIZE = [
    Probe("file", lambda _: pictures.speckled((83, 71))),
    Probe("file", lambda _: _file(Image.new("RGB", (83, 71), _COLOURS[0]))),
]


def disguises(drops_alpha: bool) -> list[Probe]:
    return _DISGUISES[: len(pictures.disguises(drops_alpha))]


def stand_in(conversation: Conversation) -> Case:
    """The same turns and parts as a user's request, with words and pictures of our own."""
    numbers = count()

    def own(part: str | ImageFile, role: str) -> str | ImageFile:
        number = next(numbers)
        if isinstance(part, str):
            return _QUESTIONS[number % len(_QUESTIONS)] if role == "user" else _FILLER.strip()
        colour = _COLOURS[number // 2 % len(_COLOURS)]
        return (
            _file(Image.new("RGB", (90 + number, 70), colour)) if number % 2 else pictures.speckled((90 + number, 70))
        )

    turns = tuple(
        replace(turn, parts=tuple(own(part, turn.role) for part in turn.parts)) for turn in conversation.messages
    )
    return prompt_case(replace(conversation, messages=turns), "probe", NEW_TOKENS)


def with_images(tiled: bool) -> list[Probe]:
    """A model that cuts images into tiles gets strips, which make fewer. No two images have the same size."""

    def size(side: int, version: int) -> tuple[int, int]:
        return (side + version) * (4 if tiled else 1), side + version

    return [
        Probe("flat", lambda version: _file(Image.new("RGB", size(40, version), (50 + 45 * (version % 4),) * 3))),
        Probe("flat", lambda version: _file(Image.new("RGB", size(50, version), _COLOURS[version % 4]))),
        Probe("detail", lambda version: pictures.speckled(size(15 if tiled else 57, version))),
        Probe("shape", lambda version: pictures.speckled((900 + version, 200 if tiled else 560))),
    ]


def _file(image: Image.Image) -> ImageFile:
    image.save(buffer := io.BytesIO(), "PNG")
    return ImageFile(buffer.getvalue(), "a probe")
