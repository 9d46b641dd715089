"""Whether the measurements keep within the user's budget. The verdict plays no part, and nothing here runs a model."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from llava_trt.diagnosis.measurements import PLAIN_CONTROL, REFERENCE_CONTROL, Measurements
from llava_trt.wording import count, percent

MOST_LEFT_OUT = 0.1
"""The share of the data that may be requests which no engine could be asked, such as those with a video."""
LEAST_LISTED = 0.5
"""A bound on the KL that rests on less of the odds cannot pass."""


@dataclass(frozen=True)
class Limit:
    name: Literal["flips", "kl"]
    allowed: float
    measured: float | None
    passed: bool | None
    """None if it could not be measured."""
    account: str


@dataclass(frozen=True)
class Gate:
    limits: list[Limit]

    @property
    def passed(self) -> bool | None:
        results = [limit.passed for limit in self.limits]
        return False if False in results else None if None in results else True

    @property
    def account(self) -> str:
        opening = {True: "Within the budget", False: "Over the budget", None: "The budget could not be checked"}
        return f"{opening[self.passed]}: {'; '.join(limit.account for limit in self.limits)}."

    def fields(self) -> dict[str, Any]:
        def figures(limit: Limit) -> dict[str, Any]:
            measured = "Infinity" if limit.measured == math.inf else limit.measured
            return {"allowed": limit.allowed, "measured": measured, "passed": limit.passed}

        given: dict[str, Any] = {limit.name: figures(limit) for limit in self.limits}
        return {"passed": self.passed, "flips": None, "kl": None, **given}


def gate(found: Measurements) -> Gate | None:
    """None if no budget was given."""
    if found.interrupted:
        budget: dict[Literal["flips", "kl"], float | None] = {"flips": found.allow_flips, "kl": found.allow_kl}
        doubt = "--allow-{} needs the whole diagnosis"
        limits = [
            Limit(name, most, None, None, doubt.format(name)) for name, most in budget.items() if most is not None
        ]
        return Gate(limits) if limits else None
    limits = [] if found.allow_flips is None else [_flips(found, found.allow_flips)]
    limits += [] if found.allow_kl is None else [_kl(found, found.allow_kl)]
    if any(check.unsettled and check.name in (REFERENCE_CONTROL, PLAIN_CONTROL) for check in found.checks):
        doubt = "--allow-{} has nothing to go by, as transformers does not agree with itself"
        limits = [Limit(limit.name, limit.allowed, None, None, doubt.format(limit.name)) for limit in limits]
    elif found.needs_pictures:
        doubt = "{}, but no prompt with a picture was compared"
        limits = [replace(one, passed=None, account=doubt.format(one.account)) if one.passed else one for one in limits]
    return Gate(limits) if limits else None


def _flips(found: Measurements, allowed: float) -> Limit:
    """Answers that could not be compared may go either way, so the result must hold for both."""
    if not found.answered:
        return Limit("flips", allowed, None, None, "--allow-flips needs answers, and the engine gave none")
    accepted = found.search and found.search.accepted
    as_logged = {index for one in found.conditions for index in one.rows}
    flips, unknown = (
        len({*accepted.differing, *as_logged} if accepted else found.flips),
        found.uncompared + found.left_out,
    )
    least, most = (100 * changed / (found.rows + unknown) for changed in (flips, flips + unknown))
    share = 100 * flips / found.rows
    account = f"{_beside(share, allowed)}% of answers differ ({allowed:g}% allowed), over {count(found.rows, 'prompt')}"
    account += f", and {count(unknown, 'more', 'more')} could not be compared" * bool(unknown)
    return Limit("flips", allowed, share, False if least > allowed else None if most > allowed else True, account)


def _kl(found: Measurements, allowed: float) -> Limit:
    """A KL has no upper bound, so one prompt that a side fails on could break any budget."""
    if (kl := found.divergence) is None:
        odds = "every token's odds, which the engine does not show"
        odds = "log-probabilities from both sides" if found.against_engine else odds
        return Limit("kl", allowed, None, None, f"--allow-kl needs {odds}")
    total = (found.rows + found.uncompared if found.answered else found.uncompared or found.rows) + found.left_out
    at_least = "at least " * (kl.listed is not None)
    account = (
        f"the mean KL is {at_least}{_beside(kl.mean, allowed)} ({allowed:g} allowed), over {count(kl.tokens, 'token')} "
    )
    account += f"from {kl.rows:,} of {count(total, 'prompt')}"
    account += f", {kl.with_images or 'none'} of them with a picture" * (kl.with_images is not None)
    if kl.listed is not None:
        account += f", from the likeliest tokens alone, which hold {percent(kl.listed)} of the odds"
    if lacking := max(kl.missing, found.uncompared * found.answered):
        account += f", but a side gave no odds for {count(lacking, 'prompt')}"
    elif lacking := found.left_out * (found.left_out > MOST_LEFT_OUT * total):
        account += f", but {count(lacking, 'request')} had to be left out"
    unsure = lacking or (kl.listed is not None and kl.listed < LEAST_LISTED)
    return Limit("kl", allowed, kl.mean, (None if unsure else True) if kl.mean <= allowed else False, account)


def _beside(value: float, allowed: float) -> str:
    """With as many digits as it takes not to look equal to the limit."""
    texts = (f"{value:.{digits}g}" for digits in range(3, 18))
    return next(text for text in texts if (float(text) == allowed) == (value == allowed))
