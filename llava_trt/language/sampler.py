"""Raw logits -> the next token, for one request."""

import numpy as np

from llava_trt.dtypes import Array
from llava_trt.errors import NumericalError, UserError
from llava_trt.language.logit_rules import LogitRules
from llava_trt.language.request import LanguageLimits, LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.language.stream import FinishReason, Step


class Sampler:
    """Holds the request's history and its own random numbers, so that its neighbours in a batch change nothing."""

    def __init__(self, request: LanguageRequest, limits: LanguageLimits) -> None:
        self._request = request
        self._sampling = sampling = request.sampling
        self._budget = request.token_budget(limits.max_seq_len)
        self._rules = LogitRules(request, limits.vocab_size, self._budget)
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._count = 0

    def step(self, raw_logits: Array) -> Step:
        """Choose from `raw_logits` [vocab] float32, which are neither changed nor kept."""
        request, forced = self._request, self._request.forced_tokens
        if not np.isfinite(raw_logits).all():
            raise NumericalError(
                "The language model gave NaN or infinite logits. "
                "Use float32 or bfloat16 for --dtype, or run `llava-trt diagnose`."
            )
        token_id, processed = (0, None) if forced and not request.processed_logits else self._choose(raw_logits)
        if forced:
            token_id = forced[self._count]
        self._count += 1
        finish_reason = self._finish_reason(token_id)
        if finish_reason is None:
            self._rules.advance(token_id)
        return Step(token_id, finish_reason, raw_logits.copy() if request.raw_logits else None, processed)

    def _choose(self, raw_logits: Array) -> tuple[int, Array | None]:
        sampling, wanted = self._sampling, self._request.processed_logits
        scores = self._rules.apply(raw_logits)
        token_id = int(scores.argmax())
        usable = np.isfinite(scores[token_id])
        if not (usable or self._request.forced_tokens):
            raise _no_token_error(scores[token_id])
        if sampling.temperature == 0 or not usable:
            return token_id, scores.copy() if wanted else None
        ids, weights = _candidates(scores, sampling)
        bounds = weights.cumsum()
        token_id = int(ids[bounds.searchsorted(self._random.random() * bounds[-1], side="right")])
        if not wanted:
            return token_id, None
        processed = np.full_like(scores, -np.inf)
        with np.errstate(over="ignore"):
            processed[ids] = scores[ids].astype(np.float64) / sampling.temperature
        return token_id, processed

    def _finish_reason(self, token_id: int) -> FinishReason | None:
        last = self._count >= self._budget
        if last and self._sampling.forced_eos_token_ids:
            return "length"
        if token_id in self._sampling.eos_token_ids and (last or not self._request.forced_tokens):
            return "stop"
        return "length" if last else None


def _candidates(scores: Array, sampling: Sampling) -> tuple[Array, Array]:
    """The ids that top-k, top-p and min-p leave, ascending, and their probabilities relative to the likeliest."""
    floor = np.partition(scores, -sampling.top_k)[-sampling.top_k] if 0 < sampling.top_k < len(scores) else -np.inf
    ids = np.flatnonzero(scores >= floor)
    with np.errstate(over="ignore"):
        weights = np.exp((scores[ids].astype(np.float64) - scores.max()) / sampling.temperature)
    keep = weights >= sampling.min_p
    if sampling.top_p < 1:
        order = weights.argsort()
        mass = weights[order].cumsum()
        keep[order[:-1][mass[:-1] <= (1 - sampling.top_p) * mass[-1]]] = False
    return ids[keep], weights[keep]


def _no_token_error(best_score: float) -> UserError:
    if best_score == -np.inf:
        return UserError(
            "The settings rule out every token. "
            "Relax the minimum length, the suppressed tokens, no_repeat_ngram_size or the output format."
        )
    return UserError("A penalty or logit_bias is so large that the logits overflow. Use a milder value.")
