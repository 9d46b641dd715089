"""Tuning a change's numbers, when none of its guesses is right."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from llava_trt.diagnosis.explain.changes import Change
from llava_trt.dtypes import Array

MOST_STEPS = 12


def fitted(change: Change, residual: Callable[[Change], Array]) -> list[Change]:
    """The best fit, after its roundings from the shortest on."""
    first = change.entry.fit[0]
    if isinstance(change.parameters[first], int):
        return [_climbed(change, first, lambda tried: float(np.square(residual(tried)).sum()))]
    start = np.concatenate([np.atleast_1d(change.parameters[name]) for name in change.entry.fit]).astype(float)
    # One number is a scale, which may be off by orders of magnitude.
    origin = np.zeros(len(start))
    values: Callable[[Array], Array] = (lambda x: start * np.exp(x)) if len(start) == 1 else (lambda x: start + x)
    length, step = len(residual(change)), 0.005

    def errors(x: Array) -> Array:
        return np.resize(residual(_with(change, values(x), 7)), length)

    def slopes(x: Array) -> Array:
        return np.stack([(errors(x + step * axis) - errors(x)) / step for axis in np.eye(len(x))], axis=1)

    best = least_squares(errors, origin, slopes, max_nfev=MOST_STEPS, ftol=1e-2, xtol=1e-6).x
    return list(dict.fromkeys(_with(change, values(best), digits) for digits in (1, 2, 3, 4, 7)))


def _with(change: Change, values: Array, digits: int) -> Change:
    numbers, parameters = iter(float(f"{value:.{digits}g}") for value in values), dict[str, Any]()
    for name in change.entry.fit:
        old = change.parameters[name]
        parameters[name] = tuple(next(numbers) for _ in old) if isinstance(old, tuple) else next(numbers)
    return change.but(**parameters)


def _climbed(change: Change, name: str, error: Callable[[Change], float]) -> Change:
    """For a whole number: steps to either side, halved when neither is better."""
    step = max(abs(change.parameters[name]) // 4, 1)
    for _ in range(2 * MOST_STEPS):
        near = [change.but(**{name: change.parameters[name] + move}) for move in (0, -step, step)]
        if (best := min(near, key=error)) == change and not (step := step // 2):
            break
        change = best
    return change
