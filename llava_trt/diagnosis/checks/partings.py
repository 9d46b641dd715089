"""Where two replies part, and each side's odds for the two tokens there."""

import math
import os

from llava_trt.diagnosis.measurements import Fork, Parting
from llava_trt.diagnosis.recording import input_steps
from llava_trt.diagnosis.recording.distances import fork_of
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.reference.checkpoint import Reference


def find_parting(reference: Reference, expected: Answer, got: Answer) -> Parting | None:
    """None if a side gave no reply, or the two chose the same tokens."""
    if expected.error or got.error or not expected.rivals or expected.token_ids == got.token_ids:
        return None
    at, other = fork_of(expected, got, reference.text_of)
    if (own := expected.token_ids[at]) == other:
        return None
    same = len(os.path.commonprefix([expected.text, got.text]))  # noqa: RUF071
    same = min(same, expected.text_lengths[at - 1] if at else 0)
    chosen, listed = got.spelt[at] if at < len(got.spelt) else (None, {})

    def fork(token: int | None, otherwise: str | None, by_engine: bool) -> Fork:
        spelt = None if token is None else reference.side.run(input_steps.spell, [token])
        text = spelt["texts"][0] if spelt and spelt.ok else otherwise
        logprob = listed.get((chosen if by_engine else text) or "")
        engine = _odds(got, at, token) if logprob is None else math.exp(min(logprob, 0))
        return Fork(token=text, reference=_odds(expected, at, token), engine=engine)

    return Parting(step=at, same_text=same, reference=fork(own, None, False), engine=fork(other, chosen, True))


def _odds(answer: Answer, at: int, token: int | None) -> float | None:
    """The likeliest tokens' share of the raw odds, divided among them as any penalties leave them."""
    if at >= len(answer.rivals) or token not in answer.rivals[at]:
        return None
    weights = {rival: math.exp(-behind) for rival, behind in answer.rivals[at].items()}
    odds = sum(map(math.exp, answer.top[at])) * weights[token] / sum(weights.values())
    return min(odds, 1) if math.isfinite(odds) else None
