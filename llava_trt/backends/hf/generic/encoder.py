"""An encoder-decoder model. The encoder gives the prompt's rows, and the language stage is the decoder alone."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from llava_trt.backends.hf.generic.feeds import IdsFeed
from llava_trt.backends.hf.generic.prompt_inputs import PromptInputs
from llava_trt.backends.hf.runtime import running, to_numpy, to_torch
from llava_trt.dtypes import Array
from llava_trt.errors import UserError
from llava_trt.language.request import LanguageLimits, LanguageRequest


@dataclass(frozen=True)
class Encoder:
    model: Any
    positions: int
    threads: int | None

    def __call__(self, token_ids: Sequence[int]) -> Array:
        _require_room("prompt", len(token_ids), self.positions, "Shorten it")
        with running(self.threads):
            source = torch.tensor([token_ids], dtype=torch.long, device=self.model.device)
            return to_numpy(self.model.get_encoder()(input_ids=source, attention_mask=torch.ones_like(source))[0][0])


@dataclass(frozen=True)
class DecoderFeed(IdsFeed):
    positions: int

    def check(self, request: LanguageRequest, limits: LanguageLimits) -> None:
        super().check(request, limits)
        _require_room("prompt", len(request.embeds), self.positions, "Shorten it")
        _require_room("reply", request.token_budget(limits.max_seq_len), self.positions, "Lower --max-new-tokens")

    def _arguments(self, request: LanguageRequest, made: PromptInputs | None, prefill: ExitStack) -> dict[str, Any]:
        return {"encoder_outputs": BaseModelOutput(to_torch(request.embeds, self.anatomy.table)[None])}


def _require_room(what: str, tokens: int, positions: int, fix: str) -> None:
    if tokens > positions:
        raise UserError(f"The {what} needs {tokens} positions, and this model has {positions} for it. {fix}.")
