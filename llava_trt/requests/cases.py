"""What a model is asked: a benchmark's rows, a file's requests, or one prompt."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from llava_trt.engine.plan import fingerprint
from llava_trt.prompt.conversation import Conversation
from llava_trt.requests.benchmarks.extraction import extract_choice
from llava_trt.requests.benchmarks.prompts import to_conversation
from llava_trt.requests.questions import Index, Question, Row, cache_friendly_order
from llava_trt.vision.pixels import ImageFile

Item = TypeVar("Item")
# A reply and the options by letter -> the chosen letter.
Scorer = Callable[[str, dict[str, str]], str | None]


@dataclass(frozen=True, eq=False)
class Case:
    row: Row
    """A prompt is a row with no options."""
    style: str = ""
    prompt: Conversation | None = None
    max_new_tokens: int | None = None
    """Its own limit, where the request came with one."""
    adapt: Callable[[Conversation], Conversation] | None = None
    """Gives the nearest request that the subject takes."""
    load: Callable[[], Conversation] | None = None
    """In place of `prompt`, for a request whose images stay on disk."""
    stop: tuple[str, ...] = ()
    stream: bool = False
    """As the request was logged."""

    @property
    def index(self) -> Index:
        return self.row.index

    @property
    def has_images(self) -> bool:
        return bool(self.prompt.images if self.prompt else self.row.images)

    def conversation(self) -> Conversation:
        """This reads the images."""
        conversation = self.load() if self.load else self.prompt or to_conversation(self.row, self.style)
        return self.adapt(conversation) if self.adapt else conversation

    @cached_property
    def digest(self) -> str:
        """The same for the same words and pictures, whatever file they came from."""
        conversation = self.conversation()
        messages = [
            (message.role, [part if isinstance(part, str) else [part.digest] for part in message.parts])
            for message in conversation.messages
        ]
        return fingerprint(messages, conversation.continue_final, conversation.raw, list(self.row.options))

    def choice(self, text: str, scorer: Scorer | None = None) -> str | None:
        if not self.row.options:
            return None
        return (scorer or extract_choice)(text, self.row.options) or None

    def outcome(self, text: str, scorer: Scorer | None = None) -> tuple[str | None, str]:
        """What two replies share if they are the same answer: the letter or, where there is none, the text."""
        choice = self.choice(text, scorer)
        return choice, "" if choice else self.stopped(text)

    def stopped(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]


def benchmark_cases(questions: Iterable[Question], style: str) -> list[Case]:
    return [Case(row, style) for row in cache_friendly_order(questions)]


def prompt_case(conversation: Conversation, index: Index = "prompt", max_new_tokens: int | None = None) -> Case:
    words = [part for message in conversation.messages for part in message.parts if isinstance(part, str)]
    return Case(Row(index, "\n".join(words), {}), prompt=conversation, max_new_tokens=max_new_tokens)


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced, with both ends among them."""
    if len(items) <= count:
        return list(items)
    return [items[step * (len(items) - 1) // max(count - 1, 1)] for step in range(count)]


def by_kind(cases: Sequence[Case]) -> list[list[Case]]:
    """Those with pictures and those without, if there are any. Neither kind speaks for the other."""
    kinds = ([case for case in cases if case.has_images is wanted] for wanted in (True, False))
    return [kind for kind in kinds if kind]


def images_in_place(conversation: Conversation, placeholder: str | None) -> Conversation:
    """A typed placeholder marks an image's place for us. Another engine refuses it, or counts one more image."""
    texts = [part for turn in conversation.messages for part in turn.parts if isinstance(part, str)]
    if not placeholder or not any(placeholder in text for text in texts):
        return conversation
    in_all = sum(text.count(placeholder) for text in texts) == len(conversation.images)
    images, turns = iter(conversation.images), []
    for turn in conversation.messages:
        words = [part for part in turn.parts if isinstance(part, str)]
        own = [part for part in turn.parts if isinstance(part, ImageFile)]
        if not in_all and sum(text.count(placeholder) for text in words) != len(own):
            turns.append(turn)
            continue
        source, parts = images if in_all else iter(own), list[str | ImageFile]()
        for first, *rest in (text.split(placeholder) for text in words):
            parts += [first, *(part for text in rest for part in (next(source), text))]
        turns.append(replace(turn, parts=tuple(part for part in parts if part != "") or ("",)))
    return replace(conversation, messages=tuple(turns))
