"""Requests that are kept as recipes, so that one can be made afresh, varied and shrunk."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from llava_trt.diagnosis.explore import pictures
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.requests.cases import Case, prompt_case
from llava_trt.vision.pixels import ImageFile

_WORDS = (
    "the a old new small green quiet river town baker train garden child road house winter morning bread window "
    "finds keeps opens sees brings leaves and near under after with before"
)


class Picture(NamedTuple):
    form: pictures.Form = "plain"
    size: tuple[int, int] = (256, 64)
    """A model that cuts pictures into tiles makes few of a strip."""
    seed: int = 0


class Filler(NamedTuple):
    characters: int


Part = str | Filler | Picture | ImageFile


class Turn(NamedTuple):
    role: str
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Request:
    turns: tuple[Turn, ...]
    max_tokens: int = 4
    settings: Mapping[str, Any] = field(default_factory=dict)
    started: bool = False
    """The last turn is the start of the reply."""
    version: int | None = 0
    """It seeds the pictures and opens the text, so that no cache knows the request. None for a user's."""

    @classmethod
    def of(cls, case: Case, max_tokens: int) -> "Request":
        conversation = case.conversation()
        turns = tuple(Turn(turn.role, turn.parts) for turn in conversation.messages)
        return cls(turns, max_tokens, started=conversation.continue_final, version=None)

    @property
    def parts(self) -> list[Part]:
        return [part for turn in self.turns for part in turn.parts]

    @property
    def has_pictures(self) -> bool:
        return any(isinstance(part, Picture | ImageFile) for part in self.parts)

    @property
    def mark(self) -> str:
        return "" if self.version is None else f"Note {self.version:06}."

    def setting(self, **settings: Any) -> "Request":
        """None takes a setting out."""
        changed = {name: value for name, value in {**self.settings, **settings}.items() if value is not None}
        return replace(self, settings=changed)

    def changing(self, change: Callable[[int, Part], Part | None]) -> "Request":
        """`change` is given each part with its place among all parts. None takes a part out."""
        places = iter(range(len(self.parts)))
        turns = [(turn.role, [change(next(places), part) for part in turn.parts]) for turn in self.turns]
        kept = (Turn(role, tuple(part for part in parts if part is not None)) for role, parts in turns)
        return replace(self, turns=tuple(turn for turn in kept if turn.parts))

    def with_part(self, place: int, new: Part | None) -> "Request":
        return self.changing(lambda at, part: new if at == place else part)

    def with_pictures(self, **fields: Any) -> "Request":
        return self.changing(lambda _, part: part._replace(**fields) if isinstance(part, Picture) else part)

    def filled(self, characters: int) -> "Request":
        return self.changing(lambda _, part: Filler(characters) if isinstance(part, Filler) else part)

    def fronted(self) -> "Request":
        """With every picture at the start of the last question."""
        last = len(self.turns) - 1 - self.started
        shown = tuple(part for part in self.parts if isinstance(part, Picture | ImageFile))
        texts = [tuple(part for part in turn.parts if isinstance(part, str | Filler)) for turn in self.turns]
        turns = (Turn(turn.role, shown * (at == last) + texts[at]) for at, turn in enumerate(self.turns))
        return replace(self, turns=tuple(turn for turn in turns if turn.parts))

    def case(self) -> Case:
        messages, opening = [], f"{self.mark} ".lstrip()
        for turn in self.turns:
            parts: list[str | ImageFile] = []
            for part in turn.parts:
                if isinstance(part, Filler):  # It joins the text after it, since templates differ on two texts.
                    opening += _filler(part.characters)
                elif isinstance(part, str):
                    parts.append(opening + part)
                    opening = ""
                elif isinstance(part, Picture):
                    parts.append(pictures.drawn((self.version or 0, part.seed), part.size, part.form))
                else:
                    parts.append(part)
            messages.append(Message(turn.role, tuple(parts)))
        return prompt_case(Conversation(tuple(messages), self.started), "probe", self.max_tokens)


def asking(*parts: Part, tokens: int = 4, **settings: Any) -> Request:
    return Request((Turn("user", parts),), tokens, settings)


def talking(*turns: tuple[str, Part] | tuple[str, Part, Part], tokens: int = 4) -> Request:
    made = tuple(Turn(role, tuple(parts)) for role, *parts in turns)
    return Request(made, tokens, started=made[-1].role == "assistant")


def _filler(characters: int) -> str:
    return f"{_text(characters.bit_length())[:characters].rstrip()}. " if characters else ""


@cache
def _text(bits: int) -> str:
    """With no pattern to follow, the logits depend on every position. A shorter text starts a longer one."""
    return " ".join(random.Random(0).choices(_WORDS.split(), k=2**bits))
