"""The sampler replayed on a side's own raw logits: which token should its settings have chosen?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llava_trt.dtypes import Array
from llava_trt.language.logit_rules import LogitRules
from llava_trt.language.request import LanguageLimits, LanguageRequest
from llava_trt.prompt.conversation import Prompt

# Tried in order, for a side whose processed logits are hidden.
COMMON_PENALTIES = (1.0, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2.0)


def rules_for(request: LanguageRequest, limits: LanguageLimits, vocab_size: int) -> LogitRules:
    budget = request.token_budget(limits.max_seq_len)
    if limits.decoder_start is not None:
        request = replace(request, prompt=Prompt((limits.decoder_start,)))
    return LogitRules(request, vocab_size, budget)


def replayed_scores(request: LanguageRequest, limits: LanguageLimits, token_ids: Sequence[int], logits: Array) -> Array:
    """[tokens, vocab]: the scores before each of `token_ids`, after the request's penalties and masks."""
    rules, rows = rules_for(request, limits, logits.shape[-1]), []
    for token_id, row in zip(token_ids, logits, strict=True):
        rows.append(rules.apply(row))
        rules.advance(token_id)
    return np.stack(rows)


def ends_as_set(request: LanguageRequest, limits: LanguageLimits, token_ids: Sequence[int], stopped: bool) -> bool:
    """Whether a reply ends at its first end token, or else at its budget or a stop string."""
    sampling, (*body, last) = request.sampling, token_ids
    budget = request.token_budget(limits.max_seq_len)
    if set(body) & set(sampling.eos_token_ids) or len(token_ids) > budget:
        return False
    return (stopped and bool(sampling.stop)) or last in sampling.eos_token_ids or len(token_ids) == budget


def score_gap(expected: Array, processed: Array) -> float:
    """The largest difference between two sets of scores. A token that only one of them masks is infinitely far."""
    with np.errstate(invalid="ignore"):
        return float(np.where(expected == processed, 0, np.abs(expected - processed)).max())


def fitting_penalty(
    request: LanguageRequest, limits: LanguageLimits, token_ids: Sequence[int], raw: Array, processed: Array | None
) -> float | None:
    """A repetition penalty under which the replay gives what the side gave, if there is one."""
    penalties: Sequence[float] = COMMON_PENALTIES
    if processed is not None:
        seen = list(set(request.prompt.token_ids))
        before, after = raw[0, seen], processed[0, seen]
        with np.errstate(all="ignore"):
            ratio = round(float(np.median(np.where(before > 0, before / after, after / before))), 3)
        penalties = [ratio] if 0 < ratio < np.inf else []
    for penalty in penalties:
        guess = replace(request, sampling=request.sampling.override(repetition_penalty=penalty))
        scores = replayed_scores(guess, limits, token_ids, raw)
        same_scores = processed is None or np.allclose(scores, processed, rtol=2e-3, atol=1e-4)
        if same_scores and scores.argmax(axis=-1).tolist() == list(token_ids):
            return penalty
    return None
