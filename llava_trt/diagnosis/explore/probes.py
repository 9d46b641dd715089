"""Requests of our own. Each kind passes through a few more stages, or can show a few more bugs, than the last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Literal

from llava_trt.diagnosis.explore import pictures
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.requests.cases import Case, prompt_case
from llava_trt.vision.pixels import ImageFile

Level = Literal["words", "flat", "detail", "shape", "file", "choices", "text"]
"""The plainest evidence that shows a bug: a prompt of words, an image of some kind, the tokens, or their text."""

NEW_TOKENS, SEARCH_TOKENS, ESSAY_TOKENS = 4, 12, 40
SPECKLED_SIDE = 384
TWINS = 3
"""Version 0 of a probe is for the search. Each proof takes this many of the others."""
# Stored traces hold the reference's replies to these, so they never change.
QUESTIONS = ("Describe the colours that you see.", "What is the first thing to notice?", "Name three shapes.")
_MORE_QUESTIONS = (
    "Write a short story that would go with a picture.",
    "Describe it in as much detail as you can.",
    "Explain how a drawing is made, step by step.",
    "Write a poem about colours.",
    "Tell a child what there is to see.",
    "List five things that come to mind, and say why.",
    "Write a letter to a friend about it.",
    "What could happen next? Give reasons.",
    "Write a paragraph for a museum's guide.",
)
# A penalty shows only in a reply that repeats itself.
_REPEATING = (
    "Describe the picture, and then describe the picture again.",
    "What is the colour? Say what the colour is three times.",
    "Name the shapes, one by one.",
    "Which comes first, and which comes after it?",
)
_OPENINGS = ("", "Use whole sentences. ", "Take your time. ", "I am curious. ")
_COLOURS = ((200, 60, 30), (20, 90, 210), (150, 220, 40), (90, 30, 160))
_FILLER = "Rivers run to the sea, trains stop at stations, and bakers rise early in the morning. "


def asking(text: str, image: ImageFile | None = None, new_tokens: int = NEW_TOKENS) -> Case:
    return prompt_case(Conversation((Message("user", (image, text) if image else (text,)),)), "probe", new_tokens)


@cache
def about(image: ImageFile | None, questions: Sequence[str] = QUESTIONS) -> list[Case]:
    return [asking(question, image) for question in questions]


def more_about(image: ImageFile | None) -> list[Case]:
    return about(image, _MORE_QUESTIONS)


def standard(reads_images: bool) -> list[Case]:
    """Those that the traces cover."""
    images = [pictures.flat(), pictures.plain()] if reads_images else []
    return [case for image in (None, *images) for case in about(image)]


def in_place_of_data(reads_images: bool) -> list[Case]:
    images = [None, pictures.plain(), pictures.speckled((320, 240))] if reads_images else [None] * 3
    asked = (asking(question, image).conversation() for question, image in zip(_MORE_QUESTIONS, images, strict=False))
    return [prompt_case(conversation, number, SEARCH_TOKENS) for number, conversation in enumerate(asked, 1)]


@cache
def essays() -> list[Case]:
    """Texts that call for long replies."""
    subjects = ("rivers", "a city at night", "bread", "the moon", "trains", "a garden", "winter", "learning to swim")
    tasks = ("Write a story about {}.", "Explain {} to a child, at length.", "Tell me all that you know of {}.")
    texts = [task.format(subject) for task in tasks for subject in subjects]
    texts += [f"Take your time. {text} Use whole sentences." for text in texts]
    return [asking(text, new_tokens=ESSAY_TOKENS) for text in texts]


@cache
def crowd() -> list[Case]:
    """Short texts of different lengths, to be sent at once."""
    words = " ".join(QUESTIONS).split()
    return [asking(" ".join(words[:length])) for length in range(1, 17)]


@dataclass(frozen=True, eq=False)
class Probe:
    """A kind of request, in as many versions as a search and its proof need."""

    level: Level
    picture: Callable[[int], ImageFile] | None = None
    padding: int = 0
    frame: Conversation | None = None
    """A user's request, whose other turns are kept."""
    make: Callable[[int], Case] | None = None
    """In place of all that, for a request that exploring has found."""

    def case(self, version: int) -> Case:
        if self.make:
            return self.make(version)
        opening, question = divmod(version, len(_REPEATING))
        text = _FILLER * self.padding + _OPENINGS[opening] + _REPEATING[question]
        case = asking(text, self.picture(version) if self.picture else None, SEARCH_TOKENS)
        if self.frame is None:
            return case
        turns = tuple(case.conversation().messages[0] if turn.role == "user" else turn for turn in self.frame.messages)
        return prompt_case(replace(self.frame, messages=turns), "probe", SEARCH_TOKENS)


WORDS = [Probe("words"), Probe("words", padding=4)]
SAME_SIZE = [
    Probe("file", lambda _: pictures.speckled((83, 71))),
    Probe("file", lambda _: pictures.filled((83, 71), _COLOURS[0])),
]
_DISGUISES = [Probe("file", lambda _, at=at: pictures.disguises()[at][0]) for at in range(2)]  # type: ignore[misc]


def with_images(tiled: bool) -> list[Probe]:
    """A model that cuts images into tiles gets strips, which make fewer. No two images have the same size."""

    def size(side: int, version: int) -> tuple[int, int]:
        return (side + version) * (4 if tiled else 1), side + version

    return [
        Probe("flat", lambda version: pictures.filled(size(40, version), (50 + 45 * (version % 4),) * 3)),
        Probe("flat", lambda version: pictures.filled(size(50, version), _COLOURS[version % 4])),
        Probe("detail", lambda version: pictures.speckled(size(15 if tiled else 57, version))),
        Probe("shape", lambda version: pictures.speckled((900 + version, 200 if tiled else 560))),
    ]


def fine_detail(tile_size: int | None) -> Probe:
    """A little larger than the tower takes. Any smoother picture's resize is lost in 16 bits."""
    side = tile_size or SPECKLED_SIDE
    return Probe("detail", lambda version: pictures.speckled((side * 5 // 4 + version, side + 3)))


def disguises(drops_alpha: bool) -> list[Probe]:
    return _DISGUISES[: len(pictures.disguises(drops_alpha))]


def without_images(case: Case) -> Case:
    conversation = case.conversation()
    turns = [
        replace(turn, parts=tuple(part for part in turn.parts if isinstance(part, str)) or ("",))
        for turn in conversation.messages
    ]
    return prompt_case(replace(conversation, messages=tuple(turns)), "probe", NEW_TOKENS)


def with_png_files(case: Case, new_tokens: int) -> Case:
    """The same request, with each JPEG file's pixels in a file that every decoder reads alike."""
    copy = _with_parts(case, new_tokens, lambda part, _role: part if isinstance(part, str) else pictures.as_png(part))
    return replace(copy, row=case.row)  # It is the user's, and no probe.


def stand_in(case: Case) -> Case:
    """The same turns and parts as a user's request, with words and pictures of our own."""
    numbers = count()

    def own(part: str | ImageFile, role: str) -> str | ImageFile:
        number = next(numbers)
        if isinstance(part, str):
            return _REPEATING[number % len(_REPEATING)] if role == "user" else _FILLER.strip()
        size, colour = (90 + number, 70), _COLOURS[number // 2 % len(_COLOURS)]
        return pictures.filled(size, colour) if number % 2 else pictures.speckled(size)

    return _with_parts(case, SEARCH_TOKENS, own)


def _with_parts(case: Case, new_tokens: int, change: Callable[[str | ImageFile, str], str | ImageFile]) -> Case:
    conversation = case.conversation()
    turns = [
        replace(turn, parts=tuple(change(part, turn.role) for part in turn.parts)) for turn in conversation.messages
    ]
    return prompt_case(replace(conversation, messages=tuple(turns)), "probe", new_tokens)
