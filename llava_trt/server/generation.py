"""One request's replies, read in worker threads and handed to the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field

from llava_trt.errors import EngineError
from llava_trt.language.reply import Piece, ReplyStream
from llava_trt.language.request import LanguageRequest
from llava_trt.language.stream import FinishReason, Prefill, Step
from llava_trt.server.metrics import Metrics
from llava_trt.server.vocabulary import Logprob


@dataclass
class Delta:
    """A stretch of one reply: a token or a few when streaming, and otherwise all of it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    prompt_logprobs: list[Logprob | None] | None = None


class Generation:
    """Reading a stream blocks, and may be what drives the engine, so each reply has a thread to itself."""

    def __init__(
        self,
        submit: Callable[[LanguageRequest], ReplyStream],
        metrics: Metrics,
        arrived: float,
        streaming: bool,
        logprob: Callable[[Step], Logprob] | None,
        prompt_logprobs: Callable[[LanguageRequest, Prefill], list[Logprob | None]] | None,
    ) -> None:
        self._submit = submit
        self._metrics = metrics
        self._arrived = arrived
        self._streaming = streaming
        self._logprob = logprob
        self._prompt_logprobs = prompt_logprobs
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Delta | BaseException] = asyncio.Queue()
        self._streams: list[ReplyStream] = []
        self._cancelled = False

    async def run(self, requests: Sequence[LanguageRequest], readers: Executor) -> AsyncIterator[list[Delta]]:
        """Yield whatever has come since the last time, until every reply has ended or one has failed."""
        for index, request in enumerate(requests):
            readers.submit(self._read, index, request)
        unfinished = len(requests)
        while unfinished:
            items = [await self._inbox.get(), *(self._inbox.get_nowait() for _ in range(self._inbox.qsize()))]
            deltas = [item for item in items if isinstance(item, Delta)]
            unfinished -= sum(delta.finish_reason is not None for delta in deltas)
            if deltas:
                yield deltas
            for item in items:
                if isinstance(item, BaseException):
                    raise item

    def cancel(self) -> None:
        self._cancelled = True
        for stream in self._streams:
            stream.cancel()

    def _read(self, index: int, request: LanguageRequest) -> None:
        try:
            stream = self._submit(request)
            self._streams.append(stream)
            # Checked after the append, so that either this or `cancel` sees the other.
            if self._cancelled:
                stream.cancel()
            self._forward(index, request, stream)
        except BaseException as error:
            self._deliver(error)

    def _forward(self, index: int, request: LanguageRequest, stream: ReplyStream) -> None:
        delta = Delta(index)
        with _Stopwatch(self._metrics, self._arrived, stream) as stopwatch:
            for piece in stream:
                stopwatch.token()
                self._extend(delta, piece)
                if self._streaming and delta.text and not delta.finish_reason:
                    self._deliver(delta)
                    delta = Delta(index)
        if self._cancelled:
            return
        if not delta.finish_reason:
            raise EngineError("The engine stopped before the reply was complete. Send the request again.")
        delta.cached_tokens = stream.tokens.prefill.cached_tokens
        if self._prompt_logprobs:
            delta.prompt_logprobs = self._prompt_logprobs(request, stream.tokens.prefill)
        self._deliver(delta)

    def _extend(self, delta: Delta, piece: Piece) -> None:
        delta.text += piece.text
        delta.token_ids.append(piece.step.token_id)
        delta.finish_reason = piece.finish_reason
        if self._logprob:
            delta.logprobs.append(self._logprob(piece.step))

    def _deliver(self, item: Delta | BaseException) -> None:
        if not self._cancelled:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._inbox.put_nowait, item)


class _Stopwatch:
    """Records one reply in the metrics."""

    def __init__(self, metrics: Metrics, arrived: float, stream: ReplyStream) -> None:
        self._metrics = metrics
        self._arrived = arrived
        self._stream = stream
        self._first: float | None = None
        self._last = time.perf_counter()

    def __enter__(self) -> "_Stopwatch":
        return self

    def token(self) -> None:
        metrics, now = self._metrics, time.perf_counter()
        if self._first is None:
            self._first = now
            metrics.running.add(self)
            metrics.first_token_seconds.observe(now - self._arrived)
            metrics.stage_seconds.labels("prefill").observe(now - self._last)
            metrics.prompt_tokens.inc(self._stream.prompt_tokens)
            metrics.cached_tokens.inc(self._stream.tokens.prefill.cached_tokens)
        else:
            metrics.token_seconds.observe(now - self._last)
        metrics.generated_tokens.inc()
        self._last = now

    def __exit__(self, *_: object) -> None:
        self._metrics.running.discard(self)
        if self._first is not None:
            self._metrics.stage_seconds.labels("decode").observe(self._last - self._first)
