"""What a pass is worth: the smallest fault that would have been seen, if it moves each logit at random."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_ndtr

from llava_trt.diagnosis.measurements import Evidence
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.numerics.floor import FAULT_MULTIPLE

MISSED = 0.05
"""The chance with which a fault of the stated size may still leave every token as it was."""


def worth(reference: Sequence[Answer], seen: float | None, has_odds: bool = True) -> Evidence:
    """`seen` is that fault's size in logits, and `reference` holds transformers' odds for the compared tokens."""
    certainty = [float(np.exp(2 * np.array(top)).sum()) for answer in reference for top in answer.top]
    # To second order, logits that move so cause this KL.
    kl = None if seen is None else seen**2 / 2 * max(1 - float(np.mean(certainty)), 0)
    return Evidence(requests=len(reference), tokens=len(certainty), sensitivity=kl, has_odds=has_odds)


def seen_in_replies(reference: Sequence[Answer], rounding: float) -> float | None:
    """With no odds, a fault shows only where it lifts a token that lay clearly behind. None if none would."""
    clearly = 2 * FAULT_MULTIPLE * rounding
    steps = (rivals.values() for answer in reference for rivals in answer.rivals)
    leads = np.array([min((behind for behind in step if behind >= clearly), default=np.inf) for step in steps])
    sizes = np.geomspace(1e-4, 10, 256)
    unchanged = log_ndtr(leads / (np.sqrt(2) * sizes[:, None])).sum(axis=1)
    return next(iter(sizes[unchanged <= np.log(MISSED)].tolist()), None)
