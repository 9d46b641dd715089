"""Replies in OpenAI's formats, whole or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, ClassVar

from starlette.responses import JSONResponse, Response, StreamingResponse

from llava_trt.server.errors import ApiError, to_api_error
from llava_trt.server.generation import Delta
from llava_trt.server.schema import GenerationRequest
from llava_trt.server.vocabulary import Logprob

Json = dict[str, Any]
EVENT_STREAM = "text/event-stream"
# The second asks nginx not to hold the events back.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_DONE = "data: [DONE]\n\n"


class Answer(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, request: GenerationRequest, model: str, prompts: Sequence[Sequence[int]]) -> None:
        """`prompts` has each prompt's token ids. Its `n` replies have consecutive indices."""
        self._request = request
        self._prompts = prompts
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK if request.stream else self.WHOLE,
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = sum(map(len, prompts))
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}

    async def response(self, batches: AsyncIterator[list[Delta]]) -> Response:
        if self._request.stream:
            # The status waits for the first token, so that an early failure gets its own.
            events = self._events(await anext(batches), batches)
            return StreamingResponse(events, media_type=EVENT_STREAM, headers=_STREAM_HEADERS)
        deltas = sorted([delta async for batch in batches for delta in batch], key=lambda delta: delta.index)
        return JSONResponse({**self._head, **self._whole(deltas), "usage": self._usage()})

    @abstractmethod
    def _whole(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def _text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...

    def _opening(self) -> list[Json]:
        return []

    async def _events(self, first: list[Delta], rest: AsyncIterator[list[Delta]]) -> AsyncIterator[str]:
        yield self._chunks(self._opening()) + self._chunks(map(self._choice, first))
        try:
            async for batch in rest:
                yield self._chunks(map(self._choice, batch))
        except Exception as error:
            yield failed_ending(to_api_error(error))
        else:
            if self._request.stream_options.include_usage:
                yield _event({**self._head, "choices": [], "usage": self._usage()})
            yield _DONE

    def _chunks(self, choices: Iterable[Json]) -> str:
        return "".join(_event({**self._head, "choices": [choice], **self._usage_in_chunk()}) for choice in choices)

    def _usage_in_chunk(self) -> Json:
        wanted = self._request.stream_options
        return {"usage": self._usage() if wanted.continuous_usage_stats else None} if wanted.include_usage else {}

    def _choice(self, delta: Delta) -> Json:
        self._completion_tokens += len(delta.token_ids)
        if delta.finish_reason:
            # A prompt counts once, and is not cached merely because its own first reply read it.
            prompt = delta.index // self._request.n
            self._cached_tokens[prompt] = min(delta.cached_tokens, self._cached_tokens.get(prompt, delta.cached_tokens))
        return {
            "index": delta.index,
            **self._text(delta.text),
            "logprobs": self._logprobs(delta) if delta.logprobs else None,
            "finish_reason": delta.finish_reason,
            **({"token_ids": delta.token_ids} if self._request.return_token_ids else {}),
        }

    def _about_prompt(self, delta: Delta) -> Json:
        """In vLLM's layout."""

        def by_id(token: Logprob) -> Json:
            return {
                str(entry.token_id): {"logprob": entry.value, "rank": entry.rank, "decoded_token": entry.text}
                for entry in (token, *token.top)
            }

        fields: Json = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = self._prompts[delta.index // self._request.n]
        if delta.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [token and by_id(token) for token in delta.prompt_logprobs]
        return fields

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }


class ChatAnswer(Answer):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def _whole(self, deltas: list[Delta]) -> Json:
        return {"choices": list(map(self._choice, deltas)), **self._about_prompt(deltas[0])}

    def _opening(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self._request.reply_count)]

    def _text(self, text: str) -> Json:
        if self._request.stream:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(logprob: Logprob) -> Json:
            named = {"id": logprob.token_id} if self._request.return_token_ids else {}
            return {**named, "token": logprob.text, "logprob": logprob.value, "bytes": list(logprob.token)}

        content = [{**entry(token), "top_logprobs": [entry(top) for top in token.top]} for token in delta.logprobs]
        return {"content": content, "refusal": None}


class CompletionAnswer(Answer):
    ID_PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, request: GenerationRequest, model: str, prompts: Sequence[Sequence[int]]) -> None:
        super().__init__(request, model, prompts)
        self._characters: Counter[int] = Counter()

    def _whole(self, deltas: list[Delta]) -> Json:
        return {"choices": [{**self._choice(delta), **self._about_prompt(delta)} for delta in deltas]}

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Json:
        tokens, offsets = delta.logprobs, []
        for token in tokens:
            offsets.append(self._characters[delta.index])
            self._characters[delta.index] += token.characters
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.value for token in tokens],
            "top_logprobs": [{entry.text: entry.value for entry in (*token.top, token)} for token in tokens],
            "text_offset": offsets,
        }


def failed_ending(error: ApiError) -> str:
    """The last events of a stream that fails after its status has gone out."""
    return _event(error.body()) + _DONE


def _event(content: Json) -> str:
    # ASCII, because some clients also split lines at Unicode's separators.
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
