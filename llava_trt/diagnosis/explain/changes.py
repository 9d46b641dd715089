"""What an entry of the catalogue is: a kind of change to transformers, with parameters to guess and fit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, TypeVar, cast

from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.plain import Run
from llava_trt.diagnosis.explore.probes import Level
from llava_trt.diagnosis.stages import Span

Parameters = Mapping[str, Any]
Apply = TypeVar("Apply", bound=Callable[..., None])


class Scene(NamedTuple):
    """What is not yet reproduced, and the run as it has been changed so far."""

    run: Run
    seen: Observation

    @property
    def files(self) -> list[bytes]:
        return [part for _, parts in self.seen.request.turns for part in parts if isinstance(part, bytes)]

    @property
    def prompt_length(self) -> int:
        return len(self.run.prepare(self.seen.request).token_ids)


Guesses = Callable[[Scene], Iterable[Parameters]]


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    stages: Span
    """Its own first, and then any other where the same mistake could lie."""
    level: Level
    says: str | Callable[..., str]
    fix: str | Callable[..., str]
    guesses: Guesses
    apply: Callable[..., None]
    fit: tuple[str, ...] = ()
    stacks: bool = False
    quotes: bool = False
    tier: int = 0
    """Entries are tried tier by tier: 1 for those that are many and seldom right, and 2 for a single layer's."""
    about: tuple[str, Any] | None = None
    """For a setting, its key and the checkpoint's value."""


@dataclass(frozen=True)
class Change:
    entry: Entry
    items: tuple[tuple[str, Any], ...]

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.items)

    def but(self, **parameters: Any) -> "Change":
        return Change(self.entry, tuple((self.parameters | parameters).items()))

    def description(self) -> str:
        says = self.entry.says
        return says.format(**self.parameters) if isinstance(says, str) else says(**self.parameters)

    def fix(self) -> str:
        return self.entry.fix if isinstance(self.entry.fix, str) else self.entry.fix(**self.parameters)


Changes = tuple[Change, ...]
ENTRIES: list[Entry] = []


def entry(
    name: str,
    stages: str,
    level: Level,
    says: str | Callable[..., str],
    fix: str | Callable[..., str],
    guesses: Guesses = lambda _: [{}],
    fit: str = "",
    stacks: bool = False,
    quotes: bool = False,
    tier: int = 0,
) -> Callable[[Apply], Apply]:
    """Add a function that changes a `Run`. It is copied into reports, so it may use only what `script.py` imports.

    `guesses` gives hashable values, the likeliest first. Numbers named in `fit` are tuned when no guess is right.
    `stacks` allows several changes of this name at once. Set `quotes` if a guess can hold words of the request or of
    its reply, so that the user's are kept from outsiders.
    """

    def add(apply: Apply) -> Apply:
        span = cast(Span, tuple(stages.split()))
        ENTRIES.append(Entry(name, span, level, says, fix, guesses, apply, tuple(fit.split()), stacks, quotes, tier))
        return apply

    return add


def grid(when: Callable[[Scene], Any] = lambda _: True, **values: Sequence[Any]) -> Guesses:
    """Every combination of the values."""
    combinations = [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    return lambda scene: combinations if when(scene) else []


def names(changes: Changes) -> list[str]:
    return list(dict.fromkeys(change.entry.name for change in changes))
