"""The choice of tokens and the stop strings of an `Engine`, as vLLM has them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

Tensor = torch.Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        in_range = {
            "temperature": self.temperature >= 0,
            "top_p": 0 < self.top_p <= 1,
            "top_k": isinstance(self.top_k, int) and self.top_k >= -1,
            "min_p": 0 <= self.min_p <= 1,
            "seed": self.seed is None or isinstance(self.seed, int),
            "frequency_penalty": abs(self.frequency_penalty) <= 2,
            "presence_penalty": abs(self.presence_penalty) <= 2,
            "repetition_penalty": self.repetition_penalty > 0,
        }
        if wrong := [name for name, fits in in_range.items() if not fits]:
            raise ValueError(f"{wrong[0]} is out of range")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5


def penalised(logits: Tensor, seen: list[int], counted: list[int], sampling: Sampling) -> Tensor:
    """The repetition penalty falls on `seen`, and the frequency and presence penalties on `counted`."""
    logits = logits.clone()
    if (factor := sampling.repetition_penalty) != 1:
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
    if counted and (sampling.frequency_penalty or sampling.presence_penalty):
        counts = torch.tensor(counted).bincount(minlength=len(logits))
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    return logits


def cut(scores: Tensor, sampling: Sampling) -> Tensor:
    """Min-p, then top-k, then top-p, each on what the one before it left."""
    if sampling.min_p:
        odds = scores.softmax(-1)
        scores = scores.where(odds >= sampling.min_p * odds.max(), -torch.inf)
    if 0 < sampling.top_k < len(scores):
        scores = scores.where(scores >= scores.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p < 1:
        odds, order = scores.softmax(-1).sort(descending=True)
        scores = scores.index_fill(0, order[odds.cumsum(0) - odds >= sampling.top_p], -torch.inf)
    return scores


def first_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)


def without_started_character(text: str) -> str:
    """The bytes of an unfinished character decode as U+FFFD until the rest come."""
    return text.rstrip("\ufffd")


def without_started_stop(text: str, stops: Sequence[str]) -> str:
    started = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(started, default=0)]
