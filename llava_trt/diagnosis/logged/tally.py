"""The evidence of any number of replies, as sums of a fixed size."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import numpy as np

from llava_trt.diagnosis.logged.draws import HEALTHY, HEAT, HEAT_MARGIN, MISSPELT, ONLY_HEAT, log_odds
from llava_trt.dtypes import Array
from llava_trt.numerics.floor import MARGIN, POWER

BAR = math.log(1000)
"""For the odds of one test. A run makes five, and the groups of requests share as much again: 1% in all."""
MISS_RATE = 0.001
"""The share of its tokens that a healthy engine may have out of bounds."""
_FAULTY_MISS_RATES = MISS_RATE * np.array([3, 10, 30, 100, 500])
_STAKES = 0.5 ** np.arange(1, 14, 2)
NOISE_SIZES = np.geomspace(0.05, 1.5, 24)
"""Of a fault that moves the gap between two logits."""
# With less evidence than would show this, or the largest of NOISE_SIZES, there is no pass.
_COARSEST_HEAT, _COARSEST_KL, _FEWEST_LISTED = 1.5, 0.3, 100


@dataclass
class Tally:
    requests: int = 0
    tokens: int = 0

    drawn: int = 0
    """Sampled tokens."""
    whole: Array = field(default_factory=partial(np.zeros, HEAT.shape))
    head: Array = field(default_factory=partial(np.zeros, HEAT.shape))
    """As `whole`, from the tokens that no server's default top-k, top-p or min-p would cut."""
    information: float = 0
    kl_per_heat: float = 0
    temperatures: float = 0
    """Summed over `drawn`."""
    outside: int = 0
    """Sampled tokens that the request's settings rule out."""
    outside_bets: Array = field(default_factory=partial(np.zeros, len(_FAULTY_MISS_RATES)))

    greedy: int = 0
    behind: int = 0
    """Greedy tokens that lie further behind the best than rounding can explain."""
    behind_bets: Array = field(default_factory=partial(np.zeros, len(_FAULTY_MISS_RATES)))
    would_miss: Array = field(default_factory=partial(np.zeros, len(NOISE_SIZES)))
    """How many replies would have such a token."""
    kl_per_noise: float = 0

    listed: int = 0
    """Tokens with a log-probability."""
    squared_error: float = 0
    squared_rounding: float = 0
    error_bets: Array = field(default_factory=partial(np.zeros, len(_STAKES)))

    def __add__(self, other: "Tally") -> "Tally":
        return self._with(other, operator.add)

    def __sub__(self, other: "Tally") -> "Tally":
        return self._with(other, operator.sub)

    def _with(self, other: "Tally", combine: Callable[[Any, Any], Any]) -> "Tally":
        return Tally(*(combine(getattr(self, one.name), getattr(other, one.name)) for one in fields(self)))

    @property
    def odds(self) -> dict[str, float]:
        """The logarithm of each test's odds of a fault. No cut that a server makes unasked can raise them."""
        return {
            "logprobs": _mean_gain(self.error_bets),
            "whole": log_odds(self.whole, ~MISSPELT & (HEAT >= 1), MISSPELT),
            "head": log_odds(self.head, ~HEALTHY, HEALTHY),
            "behind": _mean_gain(self.behind_bets),
            "outside": _mean_gain(self.outside_bets),
        }

    @property
    def failed(self) -> list[str]:
        return [test for test, odds in self.odds.items() if odds > BAR]

    @property
    def deviation(self) -> float:
        return max(self.odds.values())

    @property
    def unsettled(self) -> bool:
        """The tokens do not fit, though perhaps only for a cut that is not logged, or for being tokenised again."""
        return log_odds(self.whole, ~HEALTHY, HEALTHY) > BAR

    @property
    def telling(self) -> Array:
        """The likelihoods to explain a fault by. A cut that is not logged would mislead those of the whole."""
        odds = self.odds
        return self.head if odds["head"] > BAR >= odds["whole"] else self.whole

    @property
    def odds_against_heat(self) -> float:
        """That more is wrong than the temperature: the best guess of that kind against the best heat."""
        return float(self.telling[~ONLY_HEAT].max() - self.telling[ONLY_HEAT].max())

    @property
    def least_heat(self) -> float:
        """The logarithm of the least that would have shown, nine times in ten."""
        errors = math.sqrt(2 * (BAR + math.log(HEAT.size))) + 1.3
        return math.log(HEAT_MARGIN) + errors / math.sqrt(max(self.information, 1e-9))

    @property
    def sensitivity(self) -> float | None:
        """The least mean KL that would have shown. None if only a gross fault would."""
        if self.listed >= max(_FEWEST_LISTED, self.tokens / 2):
            return (1.5 * MARGIN) ** 2 * self.squared_rounding / self.listed / 2
        seen = []
        kl = self.least_heat * self.kl_per_heat / max(self.drawn, 1)
        if self.least_heat <= math.log(_COARSEST_HEAT) and kl <= _COARSEST_KL:
            seen.append(kl)
        if len(sizes := NOISE_SIZES[self.would_miss >= 6 + 3 * MISS_RATE * self.greedy]):
            seen.append(float(sizes[0] ** 2 * self.kl_per_noise / self.greedy))
        return max(seen, default=None)


def miss_bets(missed: bool, tokens: int) -> Array:
    """The reply is the unit, since one token that was misread can upset the next."""
    healthy, faulty = (np.log1p(-rate) * min(tokens, 256) for rate in (MISS_RATE, _FAULTY_MISS_RATES))
    return np.asarray(np.log(np.expm1(faulty) / np.expm1(healthy)) if missed and tokens else faulty - healthy)


def error_bets(multiple: float) -> Array:
    """As `numerics/floor.py` bets on an error that is this multiple of the rounding."""
    return np.asarray(np.log(1 - _STAKES + _STAKES * (multiple / MARGIN) ** POWER))


def _mean_gain(bets: Array) -> float:
    return float(np.logaddexp.reduce(bets) - math.log(len(bets)))
