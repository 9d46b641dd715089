"""Cuts a failing request down to what matters, and finds its nearest passing neighbour.

Hypothesis and its like take hundreds of tries to shrink, and here each costs seconds. This takes about twenty.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from llava_trt.diagnosis.explore.asking import Refused, Spent
from llava_trt.diagnosis.explore.conditions import PICTURE, TEXT
from llava_trt.diagnosis.explore.requests import Filler, Part, Picture, Request
from llava_trt.diagnosis.explore.trials import Trial
from llava_trt.numerics.floor import FAULT_MULTIPLE, NOISE_MULTIPLE
from llava_trt.vision.pixels import ImageFile
from llava_trt.wording import listed

_SHORT = 40
_QUESTION = "What do you see?"


class Cut(NamedTuple):
    when: str
    """What the fault needs, if the smaller request passes. It follows "It fails only"."""
    smaller: Request


@dataclass
class Shrunk:
    failing: Trial
    neighbour: Trial | None = None
    needs: tuple[str, ...] = ()
    reshaped: bool = False
    """More than lengths were cut, so the condition's name may no longer describe it."""
    edge: tuple[int, int] | None = None
    """The prompt's tokens where it last passes, and where it first fails."""

    @property
    def description(self) -> str:
        condition = self.failing.condition
        if self.edge:
            passes, fails = self.edge
            if condition.name.startswith("a prompt of") and fails - passes < 3:
                return f"It fails from {fails:,} tokens on."
            what = "" if condition.name.startswith("a prompt of") or self.reshaped else f" with {condition.name},"
            return f"It fails{what} at a prompt of {fails:,} tokens, and passes at {passes:,}."
        if condition.family in ("state", "reply") or not (self.reshaped or condition.family == "your data"):
            plain = condition.name == TEXT or (condition.name == PICTURE and not self.neighbour)
            return f"It fails {'even' if plain else 'only'} with {condition.name}."
        if self.needs and (self.failing.ruling or not condition.twin):
            return f"It fails only {listed(self.needs[:3])}."
        return "It fails on a plain request." if self.failing.ruling else f"It fails only with {condition.name}."


def shrink(failing: Trial, attempt: Callable[[Request], Trial] | None, length: Callable[[Trial], int]) -> Shrunk:
    """A cut is kept while the error stays far above rounding, or as far as it ever was."""
    bar = FAULT_MULTIPLE if (failing.multiple or 0) > FAULT_MULTIPLE else NOISE_MULTIPLE
    shrunk = Shrunk(failing)
    if attempt is None:
        return shrunk

    def tried(request: Request) -> Trial | None:
        """It becomes the failing request if it fails. Otherwise it is returned, if it clearly passes."""
        try:
            trial = attempt(request)
        except Refused:
            return None
        if (trial.multiple or 0) > bar:
            shrunk.failing = trial
        return trial if trial.multiple is not None and not trial.fails else None

    with suppress(Spent):
        passed: dict[str, Trial] = {}
        done: set[str] = set()
        while cut := next((cut for cut in _cuts(shrunk.failing.request) if cut.when not in done), None):
            before = shrunk.failing
            if trial := tried(cut.smaller):
                passed[cut.when] = trial
            if shrunk.failing is before:
                done.add(cut.when)
            else:
                shrunk.reshaped, passed, done = shrunk.reshaped or not cut.when.startswith("with your"), {}, set()
            shrunk.needs, shrunk.neighbour = tuple(passed), next(iter(passed.values()), None)
        for place, part in enumerate(shrunk.failing.request.parts):
            if isinstance(part, Filler | str) and _size(part) > (0 if isinstance(part, Filler) else _SHORT * 2):
                _shorten(shrunk, place, part, tried, length)
        if (request := shrunk.failing.request).max_tokens > 1 and shrunk.failing.ruling and not shrunk.edge:
            tried(replace(request, max_tokens=1))
    return shrunk


def _size(part: Part) -> int:
    return part.characters if isinstance(part, Filler) else len(part) if isinstance(part, str) else 0


def _shorten(
    shrunk: Shrunk,
    place: int,
    part: Filler | str,
    tried: Callable[[Request], Trial | None],
    length: Callable[[Trial], int],
) -> None:
    """By bisection. Sampled replies and penalties need some text, and no particular length."""
    low, high, passing = 0 if isinstance(part, Filler) else _SHORT, _size(part), None
    size, aimed = low, bool(shrunk.failing.condition.aim) or isinstance(part, str)
    while size < high:
        before = shrunk.failing
        trial = tried(before.request.with_part(place, Filler(size) if isinstance(part, Filler) else part[:size]))
        if shrunk.failing is before:
            low, passing = size, trial or passing
        else:
            high = size
        if passing and aimed:
            shrunk.neighbour, shrunk.edge = passing, (length(passing), max(length(shrunk.failing), length(passing) + 1))
        if not aimed or high - low <= 1 or (passing and length(shrunk.failing) == length(passing) + 1):
            return
        size = (low + high) // 2


def _cuts(request: Request) -> Iterator[Cut]:
    """The smallest changes come first, so that the first which passes is the nearest."""
    turns, parts = request.turns, request.parts
    shown = [at for at, part in enumerate(parts) if isinstance(part, Picture | ImageFile)]
    for name, value in reversed(list(request.settings.items())):
        if name == "temperature" and value not in (0, 1):
            yield Cut(f"with temperature {value}", request.setting(temperature=1))
        elif name not in ("temperature", "seed"):
            yield Cut("in a stream" if name == "stream" else f"with {name} {value}", request.setting(**{name: None}))
    for at in shown:
        if isinstance(picture := parts[at], ImageFile):
            yield Cut(f"with your picture {shown.index(at) + 1}", request.with_part(at, Picture(seed=at)))
        elif isinstance(picture, Picture) and picture.size != Picture().size:
            when = f"with a picture of {picture.size[0]} by {picture.size[1]}"
            yield Cut(when, request.with_part(at, picture._replace(size=Picture().size)))
    last = len(turns) - 1 - request.started
    if shown and last >= 0 and (fronted := request.fronted()) != request:
        earlier = any(isinstance(part, Picture | ImageFile) for turn in turns[:last] for part in turn.parts)
        yield Cut("when a picture is in an earlier turn" if earlier else "when a picture follows text", fronted)
    if request.started:
        yield Cut("with a started reply", replace(request, turns=turns[:-1], started=False))
    if system := [turn for turn in turns if turn.role == "system"]:
        yield Cut("with a system turn", replace(request, turns=tuple(turn for turn in turns if turn not in system)))
    if shown[1:]:
        yield Cut(f"with {len(shown)} pictures", request.with_part(shown[-1], None))
    if dialogue := [at for at, turn in enumerate(turns[:last]) if turn.role != "system"]:
        gone = dialogue[: max(len(dialogue) // 4 * 2, 2)]
        kept = tuple(turn for at, turn in enumerate(turns) if at not in gone)
        yield Cut(f"with {len(turns)} turns", replace(request, turns=kept))
    if len(shown) == 1 and len(parts) > 1:
        yield Cut("with a picture", request.with_part(shown[0], None))
    if request.version is None:
        for at, part in enumerate(parts):
            if isinstance(part, str) and part != _QUESTION:
                yield Cut(f"with your text in part {at + 1}", request.with_part(at, _QUESTION))
