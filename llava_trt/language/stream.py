"""What the language stage sends back."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from llava_trt.dtypes import Array

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Prefill:
    cached_tokens: int = 0
    logits: Array | None = None  # [logit positions, vocab] float32
    taps: Array | None = None  # [layers, logit positions, hidden] float32, each layer's output before the final norm


@dataclass(frozen=True)
class Step:
    token_id: int
    finish_reason: FinishReason | None = None
    """Set on the last step: "stop" for an end token that the limit did not force, otherwise "length"."""
    raw_logits: Array | None = None  # [vocab] float32, from the model
    processed_logits: Array | None = None  # [vocab] float32, after penalties, masks, temperature and truncation


class TokenStream:
    """One request's steps, from a back end to a single reader. The reader owns the arrays that it receives."""

    def __init__(self, on_cancel: Callable[[], None] = lambda: None) -> None:
        self.prefill = Prefill()
        """The back end sets this before the first step."""
        self.closed = False
        """Nothing more will come: the request has finished, failed or been cancelled."""
        self._pending: deque[Step | BaseException] = deque()
        self._changed = threading.Condition()
        self._on_cancel = on_cancel

    @property
    def ready(self) -> bool:
        """Whether reading would return at once."""
        return bool(self._pending) or self.closed

    def put(self, step: Step) -> None:
        self._send(step, last=step.finish_reason is not None)

    def fail(self, error: BaseException) -> None:
        """Raise `error` in the reader, after the steps already sent."""
        self._send(error, last=True)

    def cancel(self) -> None:
        """Stop the request and free what it holds. Safe from any thread, and at any time."""
        with self._changed:
            was_closed, self.closed = self.closed, True
            self._changed.notify_all()
        if not was_closed:
            self._on_cancel()

    def __iter__(self) -> "TokenStream":
        return self

    def __next__(self) -> Step:
        self._wait()
        if not self._pending:
            raise StopIteration
        item = self._pending.popleft()
        if isinstance(item, BaseException):
            raise item
        return item

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.ready)

    def _send(self, item: Step | BaseException, last: bool) -> None:
        with self._changed:
            if not self.closed:
                self._pending.append(item)
                self.closed = last
                self._changed.notify_all()
