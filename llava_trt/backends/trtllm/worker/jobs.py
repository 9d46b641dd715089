"""What the two APIs share: the model to open, a request in flight, and the way back to the parent."""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy.typing as npt

from .wire import Channel, Message

if TYPE_CHECKING:
    import torch

# Requests are checked before they come here, so a run of errors means that CUDA or a rank has failed for good.
FATAL_RUN_OF_ERRORS = 3


@dataclass(frozen=True)
class Model:
    """The fields of `open`."""

    api: str
    folder: str
    dtype: str
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    gpus: int
    windows: list[int]
    """Per layer, how many positions attention sees. An engine does not know that its window slides."""


def cache_tokens(max_seq_len: int, max_batch_size: int) -> int:
    """Room for a full batch, with a spare block each. TensorRT-LLM would take 90% of the free memory."""
    return max_batch_size * (max_seq_len + 128)


@dataclass
class Job:
    """The fields and tensors of `submit`."""

    id: int
    token_ids: list[int]
    row_positions: list[int]
    """The ascending prompt positions that `rows` fill."""
    max_tokens: int
    stop_ids: list[int]
    sampling: dict[str, Any]
    """Under TensorRT-LLM's names."""
    raw_logits: bool
    logit_positions: list[int]
    steered: bool
    """The parent chooses each token."""
    rows: npt.NDArray[Any] | None = None
    bias: npt.NDArray[Any] | None = None
    handle: Any = None
    """What the API knows the request by."""
    choices: "queue.SimpleQueue[int | None]" = field(default_factory=queue.SimpleQueue)


class Api(Protocol):
    settings: list[str]
    """The optional sampling settings that it applies."""
    steers: bool

    def submit(self, job: Job) -> Any:
        """Queue the job and return its handle."""
        ...

    def cancel(self, job: Job) -> None: ...

    def close(self) -> None: ...


class Jobs:
    """The requests in flight."""

    def __init__(self, channel: Channel, vocab_size: int) -> None:
        self.running: dict[int, Job] = {}
        self._channel = channel
        self._vocab_size = vocab_size
        self._errors = 0

    def report(
        self,
        job: Job,
        token_ids: Sequence[int],
        final: bool,
        raw_logits: "torch.Tensor | None",
        context_logits: "torch.Tensor | None",
    ) -> None:
        """Send new tokens with their logits. The prompt's go with the first tokens only."""
        tensors = {}
        if job.raw_logits and token_ids:
            tensors["raw_logits"] = self._logits(raw_logits, "generation")[: len(token_ids)]
        if job.logit_positions and token_ids:
            tensors["prompt_logits"] = self._logits(context_logits, "context")[job.logit_positions]
            job.logit_positions = []
        if final:
            self.running.pop(job.id, None)
        self._errors = 0
        self._send(Message("tokens", {"id": job.id, "token_ids": list(token_ids), "final": final}, tensors))

    def ask(self, job: Job, logits: "torch.Tensor") -> int | None:
        """The parent's choice of the next token. None if the job was cancelled."""
        self._send(Message("logits", {"id": job.id}, {"logits": self._logits(logits, "generation")[0]}))
        return job.choices.get()

    def fail(self, job: Job, reason: str) -> None:
        if self.running.pop(job.id, None) is None:
            return
        self._send(Message("error", {"id": job.id, "reason": reason}))
        self._errors += 1
        if self._errors >= FATAL_RUN_OF_ERRORS:
            print(f"{self._errors} requests failed in a row, the last with: {reason}", file=sys.stderr)
            os._exit(1)

    def drop(self, job_id: int) -> Job | None:
        job = self.running.pop(job_id, None)
        if job:
            job.choices.put(None)
        return job

    def _logits(self, logits: "torch.Tensor | None", phase: str) -> npt.NDArray[Any]:
        """[rows, vocab] float32. Tensor parallelism pads the vocabulary."""
        if logits is None:
            raise RuntimeError(f"TensorRT-LLM returned no {phase} logits.")
        rows: npt.NDArray[Any] = logits.reshape(-1, logits.shape[-1])[:, : self._vocab_size].float().cpu().numpy()
        return rows

    def _send(self, message: Message) -> None:
        with suppress(OSError):  # The main thread sees that the parent has gone.
            self._channel.send(message)


def vital_thread(work: Callable[[], None]) -> threading.Thread:
    """Start a thread whose failure ends the worker, so that no request waits on it for ever."""

    def run() -> None:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
