"""How a request reaches a model's `generate`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import torch

from llava_trt.backends.hf.families import Family
from llava_trt.backends.hf.runtime import to_torch, watching
from llava_trt.language.request import Capability, LanguageLimits, LanguageRequest


class Fed(NamedTuple):
    arguments: dict[str, Any]
    """For `generate`, beside the token ids and the sampling settings."""
    prompt_logits: Callable[[], torch.Tensor]
    """Those at the request's `logit_positions`, once the prompt has run."""


class Feed(Protocol):
    @property
    def model(self) -> Any: ...

    @property
    def layers(self) -> Any: ...

    @property
    def capabilities(self) -> frozenset[Capability]: ...

    def check(self, request: LanguageRequest, limits: LanguageLimits) -> None: ...

    def start(self, request: LanguageRequest, prefill: ExitStack) -> Fed:
        """`prefill` is closed once the prompt has run."""
        ...


class EmbeddingsFeed:
    """For the families whose decoders need nothing but embeddings."""

    capabilities = frozenset(Capability)

    def __init__(self, family: Family) -> None:
        self._family = family
        self.model = family.model
        self.layers = family.decoder.layers

    def check(self, request: LanguageRequest, limits: LanguageLimits) -> None:
        request.check(limits, self.capabilities)

    def start(self, request: LanguageRequest, prefill: ExitStack) -> Fed:
        decoder, positions = self._family.decoder, list(request.logit_positions)
        final: list[torch.Tensor] = []
        if positions:
            prefill.enter_context(watching([decoder.norm], lambda states: final.append(states[0, positions])))
        embeds = to_torch(request.embeds, decoder)[None]
        mask = torch.ones(embeds.shape[:2], dtype=torch.long, device=embeds.device)
        # A call of its own, so that the first token's logits are the same whether or not these are wanted.
        return Fed({"inputs_embeds": embeds, "attention_mask": mask}, lambda: self._family.head(final.pop()))
