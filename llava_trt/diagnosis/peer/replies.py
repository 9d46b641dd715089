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
        """For each step, a lower bound on the KL, and the share of the reference's odds that both sides list.

        To merge all other tokens into one can only lower a KL.
        """
        found = []
        for one, two in (pair for pair in self.steps if pair[0].top and pair[1].top):
            wanted, got = matched(one, two)
            rests = [max(1 - float(np.exp(odds).sum()), _LEAST_REST) for odds in (wanted, got)]
            kl = float(np.exp(wanted) @ (wanted - got)) + rests[0] * math.log(rests[0] / rests[1])
            found.append((max(kl, 0), 1 - rests[0]))
        return found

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


def matched(one: Step, two: Step) -> tuple[np.ndarray, np.ndarray]:
    """Each side's odds for the tokens that both list, and spell in one way only."""
    wanted, got = (_by_key(step) for step in (one, two))
    keys = [key for key in wanted if key in got]
    return np.array([wanted[key] for key in keys]), np.array([got[key] for key in keys])


def lead(own: Step, other: Step) -> float:
    """Its own token's, over the other side's. A token that it cannot tell by name is taken to be as close as any."""
    if not own.top or math.isnan(own.logprob):
        return math.inf
    unnamed = [odds for key, odds in own.top if not is_known(key) and odds != own.logprob]
    closest = own.top[1:2] if not is_known(other.key) else []
    rival = _by_key(own).get(other.key, max([own.top[-1][1], *unnamed, *(odds for _, odds in closest)]))
    return abs(own.logprob - rival)


def _by_key(step: Step) -> dict[str, float]:
    keys = [key for key, _ in step.top]
    return {key: odds for key, odds in step.top if is_known(key) and keys.count(key) == 1}


def _words(reply: Reply) -> list[str]:
    keys = [step.key for step in reply.steps]
    lists_its_end = reply.finish == "stop" and len(keys) == reply.reply_tokens
    return keys[:-1] if lists_its_end else keys
