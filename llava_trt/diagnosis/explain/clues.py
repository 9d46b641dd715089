"""What there is to reproduce in an observation, and how far a run of transformers is from it."""

import math
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.plain import Prepared, Run
from llava_trt.diagnosis.explore.probes import Level
from llava_trt.dtypes import Array

Facet = Literal["input_ids", "pixel_values", "image_embeds", "odds", "choices", "text"]
TENSORS: tuple[Facet, ...] = ("input_ids", "pixel_values", "image_embeds")
FAR = 1e6
"""The size of a difference that has no measure."""
ALIKE = 0.2
"""Two changes fit some odds alike if what one leaves beyond the other is under this share of the tolerance."""


class Clue(NamedTuple):
    """One thing to reproduce."""

    seen: Observation
    facet: Facet
    level: Level

    @property
    def has_odds(self) -> bool:
        return self.facet == "odds" and bool(self.seen.answer and self.seen.answer.top)

    @property
    def shrink(self) -> int:
        """A change must cut the difference by this factor, or it may only have fitted the rounding."""
        return 2 if self.has_odds else 3


def clues_in(seen: Observation, level: Level) -> list[Clue]:
    """In the pipeline's order."""
    clues = [Clue(seen, facet, level) for facet in TENSORS if facet in seen.shown]
    if seen.answer:
        clues += [Clue(seen, "odds", level), Clue(seen, "choices", "choices")]
        clues += [Clue(seen, "text", "text")] * seen.whole
    return clues


@dataclass(frozen=True)
class Miss:
    gap: int
    """By how many tokens the prompt's length is off."""
    residual: Array
    """In units of what rounding can cause."""

    @property
    def size(self) -> float:
        return float(np.sqrt(np.mean(np.square(self.residual)))) if len(self.residual) else 0.0

    @property
    def passes(self) -> bool:
        return not self.gap and self.size <= 1

    @property
    def rank(self) -> float:
        return (self.size + bool(self.gap)) * (1 + math.log2(1 + self.gap) / 10)


BROKEN = Miss(int(FAR), np.array([FAR]))


def difference(run: Run, prepared: Prepared, clue: Clue) -> Array:
    seen, facet = clue.seen, clue.facet
    if facet == "input_ids":
        return np.array([10.0 * _edits(run, prepared.token_ids, seen.shown[facet].tolist())])
    if facet in TENSORS:
        ours = prepared.tensors["pixel_values"] if facet == "pixel_values" else _embeds(run, prepared)
        return _relative(ours.float().cpu().numpy().ravel(), seen.shown[facet])
    assert seen.answer
    if facet == "text":
        return np.array([FAR * (not any(map(seen.says, texts_of(run, seen.reply, seen.stopped))))])
    if facet == "odds" and not seen.answer.top:
        return np.zeros(0)
    compare = _odds if facet == "odds" else _choices
    return compare(run, prepared.token_ids, seen, run.raw(run.logits(prepared, seen.reply)))


def _embeds(run: Run, prepared: Prepared) -> Tensor:
    class Found(Exception):
        pass

    def stop(_module: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
        raise Found(keywords["inputs_embeds"][0, torch.tensor(prepared.token_ids) == run.image_id])

    run.enter_context(run.decoder.register_forward_pre_hook(stop, with_kwargs=True))
    try:
        return Run.logits(run, prepared, [])
    except Found as found:
        return torch.as_tensor(found.args[0])


def _edits(run: Run, ours: list[int], theirs: list[int]) -> int:
    theirs = [run.image_id if token < 0 else token for token in theirs]
    steps = SequenceMatcher(None, ours, theirs, False).get_opcodes() if ours != theirs else []
    return sum(stop - start + other_stop - other for kind, start, stop, other, other_stop in steps if kind != "equal")


def _relative(ours: Array, theirs: Array) -> Array:
    """A spread of the values is enough to fit to."""
    if len(ours) != len(theirs):
        return np.array([FAR])
    stride = len(ours) // 20_000 | 1
    return (ours[::stride] - theirs[::stride]) / np.sqrt(np.mean(np.square(theirs, dtype=np.float64)))


def _odds(run: Run, prompt: list[int], seen: Observation, logits: Tensor) -> Array:
    """Sorted values need no token ids, and centring them ignores a padded vocabulary's share."""
    assert seen.answer
    differences = []
    for step, (row, theirs) in enumerate(zip(logits, seen.answer.top[: 1 if seen.guessed else None], strict=False)):
        ours = run.reported(row, prompt, seen.reply[:step]).topk(len(theirs)).values.numpy()
        differences.append((apart := ours - np.array(theirs)) - apart.mean())
    return np.concatenate(differences)


def _choices(run: Run, prompt: list[int], seen: Observation, logits: Tensor) -> Array:
    """The furthest that one of the subject's tokens lies behind the best."""
    if run.ends.intersection(seen.reply[:-1]):
        return np.array([FAR])
    taken = [[token] for token in seen.reply]
    if seen.stopped and run.ends.isdisjoint(seen.reply[-1:]):  # Some servers do not list the end token.
        taken.append(sorted(run.ends))
    behind = [0.0]
    for step, tokens in enumerate(taken):
        scores = run.scores(logits[step], prompt, seen.reply[:step])
        behind.append(float(scores.max() - scores[tokens].max()) if tokens else FAR)
    return np.array([max(behind)])


def texts_of(run: Run, reply: list[int], stopped: bool) -> list[str]:
    """An end token may or may not be spelt, or listed."""
    if reply and reply[-1] in run.ends:
        ordinary = reply[-1] not in run.tokenizer.all_special_ids
        return [run.text(reply), *[run.text(reply[:-1])] * ordinary]
    return [run.text([*reply, end]) for end in sorted(run.ends) if stopped] + [run.text(reply)]
