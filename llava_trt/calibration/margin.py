"""What a few held-back requests show about the mean KL of all requests of their kind."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from llava_trt.dtypes import Array

# The chance of a bound that is too low, if a gamma law holds. Heavier tails make it several times this.
_NOMINAL_RISK = 0.01
# Between two answers, KL is one squared normal error, whose variance is twice its squared mean. A sample that varies
# less may only have missed its tail.
_LEAST_RELATIVE_VARIANCE = 2


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float
    bound: float
    """The true mean is unlikely to be higher."""


def estimate(values: Sequence[Array], groups: Sequence[int]) -> Estimate:
    """`values` holds each request's KLs. Only requests of different groups are independent."""
    _, members = np.unique(groups, return_inverse=True)
    totals = np.bincount(members, [own.sum() for own in values])
    counts = np.bincount(members, [len(own) for own in values])
    if not totals.any():
        return Estimate(0, 0, 0)
    weights, shares = counts / counts.sum(), totals / totals.sum()
    seen = np.square(shares - weights).sum() * len(counts) / max(len(counts) - 1, 1)
    relative_variance = max(seen, _LEAST_RELATIVE_VARIANCE * np.square(weights).sum())
    mean = totals.sum() / counts.sum()
    # A mean of skewed values is more often too low than too high, and a normal law does not allow for that.
    unlucky = stats.gamma.ppf(_NOMINAL_RISK, 1 / relative_variance, scale=relative_variance)
    return Estimate(float(mean), float(mean * np.sqrt(relative_variance)), float(mean / unlucky))
