"""The noise floor: the error that transformers itself shows at an engine's precision.

No fixed bar works, because a mask bug and healthy 4-bit weights give the same KL. So an error is judged as a multiple
of a floor measured on the same model: a 16-bit dtype against float32, or float32 against float64.

Each request gives one such multiple, and they are weighed as a series of bets against a healthy engine. Its multiples
are taken to have a mean fourth power of at most MARGIN's. A bettor's stake then grows k times with a chance of at most
1 in k (Ville's inequality), so more requests do not make a healthy engine look worse.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

Judgement = Literal["noise", "unclear", "fault"]

NOISE_MULTIPLE = 3.0
FAULT_MULTIPLE = 10.0
"""For one request alone. Many can show a fault that is nearer to MARGIN."""
MARGIN = 2.0
"""Healthy kernels do not round as torch's do."""
POWER = 4
# Two float32 runtimes add in different orders and approximate exp and erf differently, which float64 does not show.
MIN_RELATIVE_ERROR = 2e-5
MIN_KL = 1e-7
FLOAT32_ROUNDING = 2.0**-24
_HUGE = 1e30


def floor_dtypes(dtype: str) -> tuple[str, str]:
    """The precise and the rough dtype whose distance is the floor of an engine in `dtype`."""
    return ("float64", "float32") if dtype == "float32" else ("float32", dtype)


@dataclass(frozen=True)
class NoiseFloor:
    measured: float
    minimum: float

    @classmethod
    def of_relative_error(cls, measured: float, positions: int = 0) -> Self:
        """For a decoder, give the sequence's length: a rotary angle in float32 is rounded in proportion to it."""
        return cls(measured, max(MIN_RELATIVE_ERROR, positions * FLOAT32_ROUNDING))

    @property
    def usable(self) -> bool:
        """False if transformers itself overflowed. Only the minimum is then known to be noise."""
        return math.isfinite(self.measured)

    @property
    def value(self) -> float:
        return max(self.measured, self.minimum) if self.usable else self.minimum

    def judge(self, error: float) -> Judgement:
        return self.judge_multiples([self.multiple(error)])

    def multiple(self, error: float) -> float:
        return error / self.value if self.value else math.inf if error else 0.0

    def judge_multiples(self, multiples: Sequence[float], worst: "tuple[float, NoiseFloor] | None" = None) -> Judgement:
        """`worst` is one row's error with its floor. That has a long tail, so it counts only as a clear fault."""
        if worst and worst[1].judge(worst[0]) == "fault":
            return "fault"
        odds = odds_of_a_fault(multiples)
        if odds <= odds_of_a_fault([NOISE_MULTIPLE]):
            return "noise"
        if odds <= odds_of_a_fault([FAULT_MULTIPLE]) or (all(map(math.isfinite, multiples)) and not self.usable):
            return "unclear"
        return "fault"


def odds_of_a_fault(multiples: Sequence[float]) -> float:
    """The mean gain of several bettors. Large stakes find a fault of every request, and small ones a rare fault."""
    gains = (np.minimum(np.nan_to_num(multiples, nan=_HUGE), _HUGE) / MARGIN) ** POWER
    stakes = 0.5 ** np.arange(max(len(gains), 1).bit_length())[:, None]
    with np.errstate(divide="ignore", over="ignore"):
        return float(np.exp(np.log(1 - stakes + stakes * gains).sum(axis=1)).mean())


def typical(errors: Sequence[float]) -> float:
    """A mean that weighs large errors as the bets do."""
    return float(np.mean(np.power(errors, POWER)) ** (1 / POWER))


def least_seen(multiples: Sequence[float]) -> float:
    """How large a further error on each request, as such a multiple, would have ruled out a pass."""
    sizes = np.geomspace(0.1, NOISE_MULTIPLE, 64)
    bar = odds_of_a_fault([NOISE_MULTIPLE])
    return float(next((size for size in sizes if odds_of_a_fault(np.hypot(multiples, size).tolist()) > bar), sizes[-1]))


def first_gravest(judgements: Sequence[Judgement]) -> int | None:
    """Where the first fault is or, with none, the first unclear result. None if all is noise."""
    return next((judgements.index(kind) for kind in ("fault", "unclear") if kind in judgements), None)


def is_near_tie(margin: float, logit_noise: float) -> bool:
    """Whether noise explains a flip. `logit_noise` is the largest change in one logit among the floor's samples."""
    return margin <= 2 * logit_noise  # One logit can fall by that much while its rival rises.
