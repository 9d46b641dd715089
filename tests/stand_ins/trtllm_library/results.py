"""What `generate_async` returns. It changes only as its holder takes the responses in."""

import asyncio
import queue
from dataclasses import dataclass, field
from typing import Any

import torch

from tests.stand_ins.trtllm_library.arguments import RequestError


@dataclass(slots=True)
class CompletionOutput:
    index: int = 0
    text: str = ""
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: Any = None
    generation_logits: torch.Tensor | None = None
    _before: tuple = (0, 0, 0)

    length = property(lambda self: len(self.token_ids))
    text_diff = property(lambda self: self.text[self._before[0] :])
    token_ids_diff = property(lambda self: self.token_ids[self._before[1] :])
    logprobs_diff = property(lambda self: self.logprobs[self._before[2] :])


class RequestOutput:
    def __init__(self, request, prompt, tokenizer, streaming, cancel):
        self.request_id, self.prompt, self.prompt_token_ids = request.id, prompt, list(request.token_ids)
        self.sampling_params, self.tokenizer = request.params, tokenizer
        self.outputs, self.context_logits, self.finished = [CompletionOutput()], None, False
        self._streaming, self._cancel, self._aborted, self._responses = streaming, cancel, False, queue.SimpleQueue()
        self._has_loop = asyncio._get_running_loop() is not None

    def abort(self):
        self._aborted = True
        self._cancel(self.request_id)

    def aborted(self):
        return self._aborted

    def result(self, timeout=None):
        while not self.finished:
            self._take(self._responses.get(timeout=timeout))
        return self

    def __iter__(self):
        return self

    def __next__(self):
        if self.finished:
            raise StopIteration
        if not self._streaming:
            return self.result()
        self._take(self._responses.get())
        return self

    async def __aiter__(self):
        assert self._has_loop, "The asyncio event loop was not present during initialization."
        while not self.finished:
            yield await asyncio.to_thread(next, self)

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def __await__(self):
        return self.aresult().__await__()

    def _take(self, facts):
        output, params = self.outputs[0], self.sampling_params
        if "error" in facts:
            self.finished = True
            raise RequestError(facts["error"])
        if self._streaming:
            output._before = (len(output.text), len(output.token_ids), len(output.logprobs))
        output.token_ids += [facts["token"]] if "token" in facts else []
        output.logprobs += [facts["logprobs"]] if facts.get("logprobs") else []
        output.prompt_logprobs += facts.get("prompt_logprobs", [])
        self.context_logits = facts.get("context_logits", self.context_logits)
        if (logits := facts.get("logits")) is not None:  # A stream holds only the last step's.
            earlier = [] if self._streaming or output.generation_logits is None else [output.generation_logits]
            output.generation_logits = torch.cat([*earlier, logits[None]])
        output.finish_reason = facts.get("finish_reason")
        self.finished = output.finish_reason is not None
        if "stop" in facts:  # A stop word leaves the ids, but its logits and log-probabilities stay.
            output.stop_reason, word = facts["stop"]
            output.token_ids = output.token_ids[: None if params.include_stop_str_in_output else -len(word)]
        if params.detokenize and self.tokenizer is not None:
            output.text = self.tokenizer.decode(output.token_ids, skip_special_tokens=params.skip_special_tokens)
            output.text = output.text if self.finished else output.text.rstrip("\ufffd")
            for stop in [params.stop] if isinstance(params.stop, str) else params.stop or []:
                if stop in output.text and output.finish_reason != "cancelled":
                    output.text = output.text.partition(stop)[0] + stop * params.include_stop_str_in_output
                    output.finish_reason, output.stop_reason, self.finished = "stop", stop, True
                    self.abort()
