"""One request through transformers' `generate`, observed and steered from its logits processors."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

from llava_trt.backends.hf.feed import Feed
from llava_trt.backends.hf.internals import decoding_loop
from llava_trt.backends.hf.runtime import to_numpy, watching
from llava_trt.backends.hf.settings import generate_arguments
from llava_trt.dtypes import Array
from llava_trt.errors import NumericalError, UserError
from llava_trt.language.request import LanguageRequest
from llava_trt.language.stream import FinishReason, Prefill, Step, TokenStream


class _Closed(Exception):
    """Unwinds `generate` from inside a forward pass."""


@dataclass
class _Processor:
    """transformers reads the signature of each processor's `__call__` at every token, which is slow for a method."""

    process: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def __call__(self, token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self.process(token_ids, scores)


class Generation:
    def __init__(self, feed: Feed, request: LanguageRequest, stream: TokenStream, max_seq_len: int) -> None:
        self._feed = feed
        self._request = request
        self._stream = stream
        self._history = request.prompt.token_ids if request.has_token_ids else ()
        self._reply_start = 0
        self._constraint = None if request.forced_tokens else request.constraint
        self._budget = request.token_budget(max_seq_len)
        self._device = feed.model.get_input_embeddings().weight.device
        self._random = torch.Generator(self._device)
        if request.sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(request.sampling.seed)
        self._prefill_hooks = ExitStack()
        self._taps: list[Array] = []
        self._prompt_logits: Callable[[], torch.Tensor] | None = None
        self._raw = self._processed = torch.empty(0)

    def run(self) -> None:
        request, model, layers = self._request, self._feed.model, self._feed.layers
        token_ids = torch.tensor([self._history], dtype=torch.long, device=self._device)
        with suppress(_Closed), watching(layers, self._stop_if_closed), self._prefill_hooks:
            arguments, self._prompt_logits = self._feed.start(request, self._prefill_hooks)
            if request.taps:
                self._prefill_hooks.enter_context(watching(layers, self._tap))
            model.generate(
                input_ids=token_ids,  # Beside embeddings, only the penalties read these.
                **arguments,
                logits_processor=LogitsProcessorList([_Processor(self._adjust)]),
                custom_generate=self._decode,
                **generate_arguments(model.generation_config, request.sampling, len(request.embeds), self._budget),
            )

    def _decode(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """transformers' own loop, with a step of ours on either side of the processors that it has prepared."""
        self._reply_start = input_ids.shape[1]  # An encoder-decoder model's reply does not follow the prompt.
        # `_choose` draws as the loop would, but from this request's generator and not the process's.
        generation_config.do_sample = False
        length = MaxLengthCriteria(generation_config.max_length)
        ends = StoppingCriteriaList([length]) if self._request.forced_tokens else stopping_criteria

        def send(token_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            done = ends(token_ids, scores)
            self._send(int(token_ids[0, -1]), bool(done), token_ids.shape[1] - self._reply_start == self._budget)
            return done

        return decoding_loop(
            model,
            input_ids,
            logits_processor=LogitsProcessorList(
                [_Processor(self._receive), *logits_processor, _Processor(self._choose)]
            ),
            stopping_criteria=StoppingCriteriaList([length, send]),
            generation_config=generation_config,
            **model_kwargs,
        )

    def _stop_if_closed(self, _: torch.Tensor) -> None:
        if self._stream.closed:
            raise _Closed

    def _tap(self, states: torch.Tensor) -> None:
        self._taps.append(to_numpy(states[0, list(self._request.logit_positions)]))

    def _receive(self, token_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if prompt_logits := self._prompt_logits:
            self._prompt_logits = None
            self._prefill_hooks.close()
            if self._request.logit_positions:
                taps = np.stack(self._taps) if self._taps else None
                self._stream.prefill = Prefill(logits=to_numpy(prompt_logits()), taps=taps)
        self._raw = logits[0]
        return logits.clone()

    def _adjust(self, token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """The settings that transformers lacks. It runs these after its penalties and before the temperature."""
        sampling = self._request.sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = torch.bincount(token_ids[0, self._reply_start :], minlength=scores.shape[-1])
            scores = scores - counts * sampling.frequency_penalty - (counts > 0) * sampling.presence_penalty
        if self._constraint is not None:
            allowed = torch.tensor(self._constraint.allowed(), device=scores.device)
            scores = scores.masked_fill(~allowed, -torch.inf)
        return scores

    def _choose(self, token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Leaves one token standing, for the loop's argmax."""
        self._processed = scores[0]
        if forced := self._request.forced_tokens:
            token_id = forced[token_ids.shape[1] - self._reply_start]
        elif not scores.max().isfinite():
            if not self._raw.isfinite().all():
                raise NumericalError("The language model gave NaN or infinite logits. Use --dtype float32 or bfloat16.")
            raise UserError("The sampling settings leave no token to choose. Loosen the masks, biases or penalties.")
        elif self._request.sampling.temperature > 0:
            token_id = int(torch.multinomial(scores.softmax(dim=-1), 1, generator=self._random))
        else:
            token_id = int(scores.argmax())
        choice = torch.full_like(scores, -torch.inf)
        choice[0, token_id] = 0
        return choice

    def _send(self, token_id: int, last: bool, at_limit: bool) -> None:
        request = self._request
        if self._constraint is not None and not last:
            self._constraint.advance(token_id)
        cut = at_limit and request.sampling.forced_eos_token_ids
        reason: FinishReason = "stop" if token_id in request.sampling.eos_token_ids and not cut else "length"
        raw = to_numpy(self._raw) if request.raw_logits else None
        processed = to_numpy(self._processed) if request.processed_logits else None
        self._stream.put(Step(token_id, reason if last else None, raw, processed))
