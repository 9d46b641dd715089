"""The tokens as bytes, through llguidance: for grammars, and for naming tokens in log probabilities."""

import threading
from dataclasses import dataclass

import numpy as np
from llguidance import LLTokenizer

from llava_trt.dtypes import Array
from llava_trt.engine.model import Model
from llava_trt.errors import EngineError, UserError, first_line
from llava_trt.language.request import LanguageRequest
from llava_trt.language.stream import Prefill, Step
from llava_trt.numerics.metrics import log_softmax

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    token: bytes
    value: float
    rank: int
    top: tuple["Logprob", ...] = ()

    @property
    def text(self) -> str:
        return self.token.decode(errors="backslashreplace")

    @property
    def characters(self) -> int:
        """How many characters begin in this token. UTF-8 marks the bytes that continue one."""
        return sum(byte & 0xC0 != 0x80 for byte in self.token)


class Vocabulary:
    def __init__(self, model: Model) -> None:
        self.size = model.pipeline.language.limits.vocab_size
        self.end_tokens = model.pipeline.sampling.eos_token_ids
        self._tokenizer = model.tokenizer
        self._built: LLTokenizer | None = None
        self._lock = threading.Lock()

    def logprob(self, step: Step, top_count: int) -> Logprob:
        """A token's log probability under the raw logits, and the likeliest tokens'."""
        if step.raw_logits is None:
            raise EngineError("The back end sent a token without its logits. Leave out logprobs.")
        return self._logprob(step.token_id, step.raw_logits, top_count)

    def prompt_logprobs(self, request: LanguageRequest, prefill: Prefill, top_count: int) -> list[Logprob | None]:
        """For each token of the prompt, given those before it. None for the first, and for image rows."""
        ids = request.prompt.token_ids
        logits = dict(zip(request.logit_positions, () if prefill.logits is None else prefill.logits, strict=True))
        return [
            self._logprob(token, logits[at - 1], top_count) if at - 1 in logits else None
            for at, token in enumerate(ids)
        ]

    def _logprob(self, token_id: int, logits: Array, top_count: int) -> Logprob:
        values = log_softmax(logits)
        best = np.argpartition(-values, top_count)[:top_count].tolist() if top_count else []

        def entry(token: int, rank: int, top: tuple[Logprob, ...] = ()) -> Logprob:
            value = max(LOWEST_LOGPROB, float(values[token]))
            return Logprob(token, self.tokens.decode_bytes([token]), value, rank, top)

        top = tuple(entry(token, rank) for rank, token in enumerate(sorted(best, key=lambda t: (-values[t], t)), 1))
        return entry(token_id, 1 + int((values > values[token_id]).sum()), top)

    @property
    def tokens(self) -> LLTokenizer:
        """Built on first use: it takes up to a second, and most servers never need it."""
        with self._lock:
            if self._built is None:
                try:
                    self._built = LLTokenizer(
                        self._tokenizer.to_str(),
                        n_vocab=max(self.size, self._tokenizer.get_vocab_size()),
                        eos_token=list(self.end_tokens) or None,
                    )
                except ValueError as error:
                    message = f"llguidance cannot read this model's tokenizer: {first_line(error)}."
                    raise UserError(f"{message} Leave out logprobs and structured output.") from None
            return self._built
