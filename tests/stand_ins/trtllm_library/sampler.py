"""TorchSampler, which is the default, and what each release's drops."""

from dataclasses import dataclass, fields
from types import SimpleNamespace

import torch

from tests.stand_ins.trtllm_library.batching import SamplerSettings, draw, penalised

_PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}


@dataclass
class Logprob:
    logprob: float
    rank: int


def logprobs_of(scores, token, count, with_token=True):
    values, order = scores.log_softmax(-1).sort(descending=True)
    ranks = [*range(count), *([order.tolist().index(token)] if with_token else [])]
    return {int(order[rank]): Logprob(float(values[rank]), rank + 1) for rank in ranks}


class Sampler:
    def __init__(self, setup):
        self._old = setup.release < (1, 3)
        self._dropped = _PENALTIES if setup.switches.get("STAND_IN_IGNORES_PENALTIES") else set()
        if self._old and setup.args.sampler_type != "TRTLLMSampler":
            self._dropped = _PENALTIES | {"min_p", "seed"}
        self._shared = torch.Generator().manual_seed(42)

    def start(self, params, token_ids):
        """The state of one request, whose `token_ids` grow."""
        kept = {field.name for field in fields(SamplerSettings)} - self._dropped
        settings = SamplerSettings(**{name: getattr(params, name) for name in kept})
        random = self._shared if settings.seed is None else torch.Generator().manual_seed(settings.seed)
        return SimpleNamespace(settings=settings, random=random, token_ids=token_ids, prompt_length=len(token_ids))

    def sample(self, logits, params, state):
        """A token and its log-probabilities, which come before temperature but after the bias."""
        scores = penalised(logits if params.embedding_bias is None else logits + params.embedding_bias, state)
        if len(state.token_ids) - state.prompt_length < (params.min_tokens or 0):
            scores[params.end_id] = -torch.inf
        if params._greedy_decoding:
            token = int(scores.argmax())
        else:
            token = draw(scores / (params.temperature or 1), state, params.top_k)
        if params.logprobs is None or (self._old and not params.logprobs):
            return token, None
        return token, logprobs_of(scores, token, params.logprobs, with_token=not self._old)
