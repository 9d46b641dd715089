"""What rounding alone does to the logits, measured on some of the log's replies."""

import math

import numpy as np

from llava_trt.diagnosis.logged.replaying import Pass, Replay, chosen, log_softmax
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.numerics.floor import MARGIN

_FIRST_TOKENS, _EVERY, _LIKELIEST = 128, 64, 4
_LEAST = 1e-3  # Two float32 runtimes differ by more than float64 shows.


class Rounding:
    """For replies of one kind: with pictures, or without."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._seen = self._tokens = 0
        self._squared_gap = self._squared_logprob = 0.0

    @property
    def gap(self) -> float:
        """The usual change in the gap between two of the likeliest logits."""
        return max(math.sqrt(self._squared_gap / max(self._tokens, 1)), _LEAST)

    @property
    def logprob(self) -> float:
        return max(math.sqrt(self._squared_logprob / max(self._tokens, 1)), _LEAST)

    @property
    def tie(self) -> float:
        return 2 * MARGIN * self.gap

    def sample(self, replay: Replay) -> None:
        """The first few replies are measured, and then one in many."""
        self._seen += 1
        if self._tokens < _FIRST_TOKENS or self._seen % _EVERY == 0:
            gap, _, logprob = self.on(replay, read := replay.first)
            self._tokens += len(read.tokens)
            self._squared_gap += gap**2 * len(read.tokens)
            self._squared_logprob += logprob**2 * len(read.tokens)

    def on(self, replay: Replay, read: Pass) -> tuple[float, float, float]:
        """This reply's own `gap`, its largest, and `logprob`."""
        rough = replay.rounded(read.tokens, self._precision)
        likeliest = np.argpartition(-read.logits, _LIKELIEST, axis=1)[:, :_LIKELIEST]
        changes = np.take_along_axis(rough - read.logits, likeliest, axis=1)
        logprobs = chosen(log_softmax(rough) - log_softmax(read.logits), read.tokens)
        usual = math.sqrt(2 * changes.var(axis=1, ddof=1).mean())
        return usual, float(np.ptp(changes, axis=1).max()), math.sqrt(np.square(logprobs).mean())
