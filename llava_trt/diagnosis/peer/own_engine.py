"""An engine folder of ours, which replies in the form that a server does."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from llava_trt.client.completion import PromptIds
from llava_trt.client.server import TOP_LOGPROBS
from llava_trt.diagnosis.recording import input_steps
from llava_trt.diagnosis.subjects.advice import advice_for
from llava_trt.diagnosis.subjects.in_use import replies_in_use
from llava_trt.diagnosis.subjects.protocol import Query, Subject
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.numerics.metrics import log_softmax
from llava_trt.options import is_coarse


class OwnEngine(Subject):
    shows = frozenset({"text", "odds", "prompt_tokens", "input_ids", "inputs_embeds"})
    takes = frozenset({"requests", "settings", "cancelling", "inputs_embeds"})
    raw_prompts = False

    def __init__(self, model: Model) -> None:
        self._model, settings = model, model.settings
        self.name, self.label, self.advice = model.name, f"{settings.backend}, {settings.dtype}", advice_for(model)
        self.dtype, self.rounds_activations = settings.dtype, is_coarse(settings.weights)
        self.max_seq_len = model.pipeline.language.limits.max_seq_len
        self.spell = cache(self._spell)

    def show(self, point: str, query: Query) -> Any:
        try:
            prompt, embeds = self._model.pipeline.prepare(query.case.conversation())
        except UserError:
            return None
        return PromptIds(tuple(input_steps.portable_ids(prompt))) if point == "input_ids" else embeds.astype(np.float32)

    def reply(self, query: Query) -> Any:
        [reply] = self.replies([query])
        return reply

    def replies(self, queries: Iterable[Query]) -> Iterator[Any]:
        waiting, size = list(queries), max(self._model.pipeline.language.limits.max_batch_size, 3)
        for batch in (waiting[start : start + size] for start in range(0, len(waiting), size)):
            replies = list(replies_in_use(self._model, batch))
            if batch[1:] and isinstance(replies[0], Exception):  # One that is refused takes its batch with it.
                yield from map(self.reply, batch)
            else:
                yield from (self._with_steps(reply) if isinstance(reply, dict) else reply for reply in replies)

    def _with_steps(self, reply: dict[str, Any]) -> dict[str, Any]:
        token_ids, logits, steps = reply.pop("output_ids"), reply.pop("logits"), []
        for token, odds in zip(token_ids, () if logits is None else log_softmax(logits), strict=False):
            top = [(self._key(int(rival)), float(odds[rival])) for rival in np.argsort(-odds)[:TOP_LOGPROBS]]
            steps.append((self._key(token), float(odds[token]), top))
        return reply | {"steps": steps, "reply_tokens": len(token_ids)}

    def _key(self, token: int) -> str:
        """A part of a character has no spelling that another engine would share."""
        is_whole = "\ufffd" not in self._model.tokenizer.decode([token])
        return (self.spell(token) if is_whole else "\ufffd").encode().hex()

    def _spell(self, token: int) -> str:
        return str(input_steps.spell(self._model, [token])["texts"][0])
