"""Two engines' replies to one request. Neither can replay the other's, so they are compared as far as they agree."""

import math
from typing import NamedTuple

import numpy as np

from llava_trt.diagnosis.explore.rules import COMPARED, Reply, Step, is_complete, is_known, odds_gap

_LEAST_REST = 1e-6
"""Rounding hides any smaller share of the odds."""


class Pair(NamedTuple):
    wanted: Reply
    got: Reply

    @property
    def gap(self) -> float | None:
        return odds_gap(*self)

    @property
    def steps(self) -> list[tuple[Step, Step]]:
        """Those that surely followed the same tokens."""
        shared, aligned = [], is_complete(self.wanted) and is_complete(self.got)
        for one, two in zip(self.wanted.steps, self.got.steps, strict=False):
            if one.key != two.key and not aligned:
                break
            shared.append((one, two))
            if one.key != two.key or not (is_known(one.key) or self.wanted.text == self.got.text):
                break
        return shared

    @property
    def fork(self) -> tuple[Step, Step] | None:
        """Where the two chose different tokens."""
        last = self.steps[-1:]
        return last[0] if last and last[0][0].key != last[0][1].key and self.wanted.text != self.got.text else None

    @property
    def same_tokens(self) -> bool:
        """Servers spell an end token in different ways, and some do not list it."""
        one, two = (_words(reply) for reply in self)
        return bool(one) and one == two and all(map(is_known, one)) and all(map(is_complete, self))

    @property
    def leads(self) -> tuple[float, float] | None:
        """How far each side's token lay ahead of the other's, at least, where they part."""
        if fork := self.fork:
            return lead(*fork), lead(*reversed(fork))
        at, longer = len(self.steps), max(self, key=lambda reply: len(reply.steps))
        shorter = self.got if longer is self.wanted else self.wanted
        if at == len(shorter.steps) < len(longer.steps) and shorter.finish == "stop" and is_complete(shorter) and at:
            ahead = lead(longer.steps[at], Step("", 0, []))  # The shorter one does not list its end token.
            return ahead, ahead
        return None

    def least_kl(self) -> list[tuple[float, float]]:
        """For each step, a lower bound on the KL, and the share of the odds that the reference lists."""
        return [_least_kl(one, two) for one, two in self.steps if one.top and two.top]

    def reshaping(self) -> float:
        """How far most likely tokens move. A penalty moves only a few, and a temperature all in proportion."""
        sizes = []
        for wanted, got in (matched(*pair) for pair in self.steps):
            if len(wanted) >= COMPARED // 2 and np.ptp(wanted):
                slopes = np.diff(got)[np.diff(wanted) != 0] / np.diff(wanted)[np.diff(wanted) != 0]
                rests = (got - slope * wanted for slope in (1, np.median(slopes)))
                sizes.append(min(float(np.median(np.abs(rest - np.median(rest)))) for rest in rests))
            elif self.wanted.steps:
                sizes.append(math.inf)
        return float(np.median(sizes)) if sizes else 0


def _least_kl(one: Step, two: Step) -> tuple[float, float]:
    """A token that the engine does not list is no likelier than its last. To merge all others can only lower a KL."""
    wanted, got = (np.exp(odds) for odds in matched(one, two))
    named, own = _by_key(one), _by_key(two)
    unnamed = [odds for key, odds in two.top if key not in own]  # Any of these may be such a token.
    most = math.exp(max([two.top[-1][1], *unnamed]))
    ratio = max(1 - got.sum(), _LEAST_REST) / max(1 - wanted.sum(), _LEAST_REST)
    capped = [math.exp(odds) for key, odds in named.items() if key not in own and math.exp(odds) * ratio > most]
    sides = (np.append(wanted, capped), np.append(got, [most] * len(capped)))
    first, second = (np.append(side, max(1 - side.sum(), _LEAST_REST)).clip(min=1e-300) for side in sides)
    return max(float(first @ np.log(first / second)), 0), min(sum(math.exp(odds) for _, odds in one.top), 1)


def matched(one: Step, two: Step) -> tuple[np.ndarray, np.ndarray]:
    """Each side's odds for the tokens that both list, and spell in one way only."""
    wanted, got = (_by_key(step) for step in (one, two))
    keys = [key for key in wanted if key in got]
    return np.array([wanted[key] for key in keys]), np.array([got[key] for key in keys])


def lead(own: Step, other: Step) -> float:
    """Its own token's, over the other side's. One that it cannot tell by name is taken to be as close as any."""
    if len(own.top) < 2 or math.isnan(own.logprob):
        return math.inf
    listed = _by_key(own)
    unnamed = [odds for key, odds in own.top if key not in listed and (key, odds) != own[:2]]
    rivals = [listed[other.key]] if other.key in listed else unnamed or [own.top[1][1]] * (not is_known(other.key))
    return abs(own.logprob - max(rivals, default=own.top[-1][1]))


def lists(own: Step, other: Step) -> bool:
    """Whether the other side's token may be among its likeliest."""
    return not is_known(other.key) or any(key == other.key or not is_known(key) for key, _ in own.top)


def _by_key(step: Step) -> dict[str, float]:
    keys = [key for key, _ in step.top]
    return {key: odds for key, odds in step.top if is_known(key) and keys.count(key) == 1}


def _words(reply: Reply) -> list[str]:
    keys = [step.key for step in reply.steps]
    lists_its_end = reply.finish == "stop" and len(keys) == reply.reply_tokens
    return keys[:-1] if lists_its_end else keys
