"""The language stage: requests run one after another on a worker thread, and stream their tokens back."""

import atexit
import threading
from collections import deque
from typing import Any

from llava_trt.backends.hf.feed import Feed
from llava_trt.backends.hf.generation import Generation
from llava_trt.backends.hf.runtime import running
from llava_trt.errors import EngineError
from llava_trt.language.request import LanguageLimits, LanguageRequest
from llava_trt.language.stream import TokenStream

CLOSED = "The model has been closed. Load it again."


class TransformersLanguage:
    def __init__(self, feed: Feed, limits: LanguageLimits, threads: int | None) -> None:
        self.limits = limits
        self.failure: str | None = None
        self.capabilities = feed.capabilities
        self.feed = feed
        self._threads = threads
        self._queue: deque[tuple[LanguageRequest, TokenStream]] = deque()  # The first is the one that is running.
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    @property
    def model(self) -> Any:
        """transformers' own model, for running it at another precision or with another attention kernel."""
        return self.feed.model

    def submit(self, request: LanguageRequest) -> TokenStream:
        self.feed.check(request, self.limits)
        stream = TokenStream()
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            self._queue.append((request, stream))
            if len(self._queue) == 1:
                self._worker = _Worker(self)
                self._worker.start()
        return stream

    def close(self) -> None:
        with self._lock:
            self.failure = CLOSED
            for _, stream in self._queue:
                stream.fail(EngineError(CLOSED))
            worker, self._worker = self._worker, None
        if worker:
            worker.join()

    def work(self) -> None:
        """Run requests until none is left. An idle stage has no thread, so dropping it frees the model."""
        while True:
            self._run(*self._queue[0])
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return

    def _run(self, request: LanguageRequest, stream: TokenStream) -> None:
        if stream.closed:
            return
        try:
            with running(self._threads):
                Generation(self.feed, request, stream, self.limits.max_seq_len).run()
        except Exception as error:
            stream.fail(error)


class _Worker(threading.Thread):
    def __init__(self, stage: TransformersLanguage) -> None:
        super().__init__(name="llava-trt-hf", daemon=True)
        self.stage: TransformersLanguage | None = stage

    def run(self) -> None:
        if self.stage:
            self.stage.work()
        self.stage = None


@atexit.register
def _stop_workers() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    for thread in threading.enumerate():
        if isinstance(thread, _Worker):
            if stage := thread.stage:
                stage.close()
            thread.join()
