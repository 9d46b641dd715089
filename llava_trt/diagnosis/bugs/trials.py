"""How far transformers, with some changes, is from what the subject was seen to do."""

import copy
import hashlib
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import wraps
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from llava_trt.diagnosis.bugs.entries import Changes, Level
from llava_trt.diagnosis.bugs.sightings import Sighting
from llava_trt.diagnosis.bugs.steps import Prepared, Run
from llava_trt.dtypes import Array

Facet = Literal["input_ids", "pixel_values", "image_embeds", "odds", "choices", "text"]
TENSORS: tuple[Facet, ...] = ("input_ids", "pixel_values", "image_embeds")
FAR = 1e6
"""The size of a difference that has no measure."""


class Clue(NamedTuple):
    """One thing to reproduce."""

    seen: Sighting
    facet: Facet
    level: Level


def clues_in(seen: Sighting, level: Level) -> list[Clue]:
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


class _Recent(OrderedDict[Hashable, Any]):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def made(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self:
            self[key] = make()
            if len(self) > self._most:
                self.popitem(last=False)
        self.move_to_end(key)
        return self[key]


class Trials:
    """Pixel values, the tower's output and logits are each kept until something before them changes."""

    def __init__(self, start: Callable[[], Run], tolerances: Mapping[str, float]) -> None:
        self._start, self._tolerances = start, tolerances
        self._pixels, self._features, self._logits = _Recent(8), _Recent(64), _Recent(128)
        self._misses: dict[tuple[Changes, Sighting, Facet], Miss] = {}
        self._replies: dict[tuple[Changes, Sighting], str] = {}
        self._prepared = _Recent(4)
        self.passes = 0
        """How often the language model has run."""

    @contextmanager
    def run(self, changes: Changes) -> Iterator[Run]:
        with self._start() as run, torch.no_grad():
            for change in changes:
                change.entry.apply(run, **change.parameters)
            self._remember(run, changes)
            yield run

    def gap(self, changes: Changes, clue: Clue) -> int:
        """The cheapest test of all, since no model runs."""
        if clue.facet != "odds" or not clue.seen.answer or clue.seen.answer.prompt_tokens is None:
            return 0
        try:
            return abs(len(self.prepared(changes, clue.seen).token_ids) - clue.seen.answer.prompt_tokens)
        except Exception:  # A change may not suit this model, and transformers can then fail in any way.
            return BROKEN.gap

    def miss(self, changes: Changes, clue: Clue) -> Miss:
        if (key := (changes, clue.seen, clue.facet)) not in self._misses:
            try:
                with_nan = self.measure(changes, clue)
                residual = np.nan_to_num(with_nan, nan=FAR, posinf=FAR, neginf=-FAR).astype(np.float64)
                self._misses[key] = Miss(self.gap(changes, clue), residual)
            except Exception:
                self._misses[key] = BROKEN
        return self._misses[key]

    def prepared(self, changes: Changes, seen: Sighting) -> Prepared:
        def prepare() -> Prepared:
            with self.run(changes) as run:
                return run.prepare(seen.request)

        return self._prepared.made((_of(changes, "image", "preprocess", "prompt", "vision"), seen), prepare)

    def reply(self, changes: Changes, seen: Sighting) -> str:
        if (changes, seen) not in self._replies:
            self._replies[changes, seen] = self._reply(changes, seen)
        return self._replies[changes, seen]

    def _reply(self, changes: Changes, seen: Sighting) -> str:
        """Greedy. One pass gives as much of it as is the subject's."""
        prepared = self.prepared(changes, seen)
        with self.run(changes) as run:
            reply: list[int] = []
            for logits, token in zip(run.raw(run.logits(prepared, seen.reply)), [*seen.reply, None], strict=True):
                reply.append(int(run.scores(logits, prepared.token_ids, reply).argmax()))
                if reply[-1] != token or token in run.ends:
                    break
            texts = _texts(run, run.generate(prepared, seen.budget, reply[: seen.budget]), False)
            return seen.answer.text if seen.answer and any(map(seen.says, texts)) else texts[0]

    def opening(self, changes: Changes, seen: Sighting) -> tuple[int, float]:
        """The prompt's length and the first token's log-probability, as the script prints them."""
        prepared = self.prepared(changes, seen)
        with self.run(changes) as run:
            first = run.reported(run.raw(run.logits(prepared, seen.reply))[0], prepared.token_ids, [])
            return len(prepared.token_ids), round(float(first.log_softmax(-1).max()), 4)

    def measure(self, changes: Changes, clue: Clue) -> Array:
        seen, facet = clue.seen, clue.facet
        prepared = Prepared([], {}) if facet == "text" else self.prepared(changes, seen)
        with self.run(changes) as run:
            if facet == "input_ids":
                return np.array([10.0 * _edits(run, prepared.token_ids, seen.shown[facet].tolist())])
            if facet in TENSORS:
                ours = prepared.tensors["pixel_values"] if facet == "pixel_values" else _embeds(run, prepared)
                return _relative(ours.float().cpu().numpy().ravel(), seen.shown[facet]) / self._tolerances[facet]
            assert seen.answer
            if facet == "text":
                return np.array([FAR * (not any(map(seen.says, _texts(run, seen.reply, seen.stopped))))])
            if facet == "odds" and not seen.answer.top:
                return np.zeros(0)
            logits = run.raw(run.logits(prepared, seen.reply))
            compare = _odds if facet == "odds" else _choices
            return compare(run, prepared.token_ids, seen, logits) / self._tolerances[facet]

    def _remember(self, run: Run, changes: Changes) -> None:
        tower, logits = _of(changes, "vision", "projector"), run.logits

        def remembered(owner: Any, name: str, kept: _Recent, context: Hashable) -> None:
            right = getattr(owner, name)

            @wraps(right)  # generate reads its signature.
            def call(*arguments: Any, **keywords: Any) -> Any:
                key = context, _digest([arguments, keywords])
                return copy.copy(kept.made(key, lambda: _slim(right(*arguments, **keywords))))

            run.set(owner, name, call)

        def counted(prepared: Prepared, reply: list[int]) -> Tensor:
            self.passes += 1
            return logits(prepared, reply)

        def kept_logits(prepared: Prepared, reply: list[int]) -> Any:
            decoder = tuple(change for change in _of(changes, "language") if change.entry.name != "logit-scale")
            key = decoder, tower if prepared.tensors else (), _digest([prepared, reply])
            return self._logits.made(key, lambda: counted(prepared, reply))

        if run.image_processor:
            remembered(run.image_processor, "preprocess", self._pixels, _of(changes, "preprocess"))
        if hasattr(run.model.base_model, "get_image_features"):
            remembered(run.model.base_model, "get_image_features", self._features, tower)
        run.set(run, "logits", kept_logits)


def _of(changes: Changes, *stages: str) -> Changes:
    return tuple(change for change in changes if change.entry.stages[0] in stages)


def _digest(value: Any) -> Hashable:
    if isinstance(value, Image.Image):
        return value.size, hashlib.sha1(value.tobytes()).digest()
    if torch.is_tensor(value):
        return tuple(value.shape), hashlib.sha1(value.cpu().reshape(-1).view(torch.uint8).numpy().data).digest()
    if isinstance(value, Mapping):
        return tuple((name, _digest(item)) for name, item in value.items())
    return tuple(map(_digest, value)) if isinstance(value, list | tuple) else repr(value)


def _slim(output: Any) -> Any:
    """Each layer's states would take a hundred times the room of the features."""
    if getattr(output, "hidden_states", None) is not None:
        output.hidden_states = ()
    return output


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


def _odds(run: Run, prompt: list[int], seen: Sighting, logits: Tensor) -> Array:
    """Sorted values need no token ids, and centring them ignores a padded vocabulary's share."""
    assert seen.answer
    differences = []
    for step, (row, theirs) in enumerate(zip(logits, seen.answer.top[: 1 if seen.guessed else None], strict=False)):
        ours = run.reported(row, prompt, seen.reply[:step]).topk(len(theirs)).values.numpy()
        differences.append((difference := ours - np.array(theirs)) - difference.mean())
    return np.concatenate(differences)


def _choices(run: Run, prompt: list[int], seen: Sighting, logits: Tensor) -> Array:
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


def _texts(run: Run, reply: list[int], stopped: bool) -> list[str]:
    """An end token may or may not be spelt, or listed."""
    if reply and reply[-1] in run.ends:
        ordinary = reply[-1] not in run.tokenizer.all_special_ids
        return [run.text(reply), *[run.text(reply[:-1])] * ordinary]
    return [run.text([*reply, end]) for end in sorted(run.ends) if stopped] + [run.text(reply)]
