"""What the language stage is asked, and what it can be asked."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

import numpy as np

from llava_trt.dtypes import Array
from llava_trt.errors import NumericalError, UserError
from llava_trt.language.sampling import Sampling
from llava_trt.prompt.conversation import Prompt


class Capability(StrEnum):
    """What a request may need beyond plain generation. Every back end can bypass its caches."""

    INJECT_TEXT_ROWS = "injected text rows"
    FORCED_TOKENS = "forced tokens"
    PROMPT_LOGITS = "prompt logits"
    RAW_LOGITS = "raw logits"
    PROCESSED_LOGITS = "processed logits"
    TAPS = "layer taps"
    CONSTRAINT = "token constraints"


class TokenConstraint(Protocol):
    """The state of one request's grammar."""

    def allowed(self) -> Array:
        """[vocab] bool. Once the grammar is complete, only end tokens."""
        ...

    def advance(self, token_id: int) -> None: ...


@dataclass(frozen=True)
class LanguageLimits:
    max_seq_len: int
    max_batch_size: int
    hidden_size: int
    vocab_size: int
    decoder_start: int | None = None
    """In an encoder-decoder model the reply follows this token, so no penalty or length rule counts the prompt."""

    def check_prompt_length(self, tokens: int) -> None:
        if tokens == 0:
            raise UserError("The prompt has no tokens. Give some text or an image.")
        if tokens >= self.max_seq_len:
            raise self.too_long(f"{tokens} tokens")

    def too_long(self, size: str) -> UserError:
        return UserError(
            f"The prompt has {size}, and this model holds {self.max_seq_len} tokens with the reply. "
            "Shorten it, use fewer images or --no-tiling, or raise --max-seq-len."
        )


@dataclass(frozen=True)
class LanguageRequest:
    prompt: Prompt
    embeds: Array  # [prompt tokens, hidden], in the hand-over dtype
    sampling: Sampling
    injected: bool = False
    """The text rows come from elsewhere, so the stage may not look them up by id. Implies `bypass_cache`."""
    has_token_ids: bool = True
    """False for embeddings that came alone. The prompt's ids are then filler, which no penalty counts."""
    bypass_cache: bool = False
    """Neither read nor write the prefix cache."""
    forced_tokens: tuple[int, ...] = ()
    """Emit exactly these, through the real decode path, whatever the sampler and the end tokens say."""
    logit_positions: tuple[int, ...] = ()
    """Ascending prompt positions whose raw logits go in `Prefill.logits`."""
    taps: bool = False
    """Put each layer's output at `logit_positions` in `Prefill.taps`."""
    raw_logits: bool = False
    processed_logits: bool = False
    constraint: TokenConstraint | None = None

    @property
    def uses_cache(self) -> bool:
        return not (self.bypass_cache or self.injected)

    @property
    def needs(self) -> frozenset[Capability]:
        wanted = {
            Capability.INJECT_TEXT_ROWS: self.injected,
            Capability.FORCED_TOKENS: self.forced_tokens,
            Capability.PROMPT_LOGITS: self.logit_positions,
            Capability.RAW_LOGITS: self.raw_logits,
            Capability.PROCESSED_LOGITS: self.processed_logits,
            Capability.TAPS: self.taps,
            Capability.CONSTRAINT: self.constraint is not None,
        }
        return frozenset(capability for capability, value in wanted.items() if value)

    @property
    def shortest_reply(self) -> int:
        """The tokens due before an end token. As in transformers, `min_new_tokens` overrides `min_length`."""
        return self.sampling.min_new_tokens or max(self.sampling.min_length - len(self.prompt.token_ids), 0)

    def token_budget(self, max_seq_len: int) -> int:
        return len(self.forced_tokens) or self.sampling.token_budget(len(self.prompt.token_ids), max_seq_len)

    def check(self, limits: LanguageLimits, capabilities: frozenset[Capability]) -> None:
        """Refuse what a language stage cannot run. Each stage's `submit` starts with this."""
        if missing := self.needs - capabilities:
            raise UserError(f"This back end does not offer {', '.join(sorted(missing))}. Use --backend onnx or hf.")
        length = len(self.prompt.token_ids)
        limits.check_prompt_length(length)
        if length + len(self.forced_tokens) > limits.max_seq_len:
            raise limits.too_long(f"{length} tokens and {len(self.forced_tokens)} forced ones")
        if self.embeds.shape != (length, limits.hidden_size):
            raise UserError(
                f"inputs_embeds has shape {list(self.embeds.shape)}, but {length} tokens of this model need "
                f"{[length, limits.hidden_size]}. Use embeddings made for this model."
            )
        if not np.isfinite(self.embeds).all():
            raise NumericalError("inputs_embeds holds NaN or infinity. Make the embeddings again in float32.")
        positions = list(self.logit_positions)
        if positions != sorted(set(positions)) or any(not 0 <= position < length for position in positions):
            raise UserError(f"Logit positions must ascend and lie between 0 and {length - 1}.")
        if self.taps and not positions:
            raise UserError("Layer taps are taken at the logit positions. Give at least one.")
        self._check_token_ids(limits.vocab_size)

    def _check_token_ids(self, vocab_size: int) -> None:
        sampling = self.sampling
        named = {
            "the prompt": self.prompt.token_ids,
            "forced_tokens": self.forced_tokens,
            "logit_bias": tuple(sampling.logit_bias),
            "bad_words_ids": tuple(token for word in sampling.bad_words_ids for token in word),
            "forced_bos_token_id": (sampling.forced_bos_token_id or 0,),
            "forced_eos_token_ids": sampling.forced_eos_token_ids,
        }
        for name, ids in named.items():
            if ids and (min(ids) < 0 or max(ids) >= vocab_size):
                raise UserError(f"A token id in {name} is outside the vocabulary. Use ids from 0 to {vocab_size - 1}.")
