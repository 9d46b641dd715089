"""The reference with some changes made to it."""

import copy
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from llava_trt.diagnosis.explain.bounds import CheckedIndices
from llava_trt.diagnosis.explain.changes import Changes
from llava_trt.diagnosis.explain.clues import BROKEN, FAR, Clue, Facet, Miss, clues_in, difference, texts_of
from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.plain import Prepared, Run
from llava_trt.dtypes import Array
from llava_trt.requests.cases import Case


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


class ChangedReference:
    """Pixel values, the tower's output and logits are each kept until something before them changes."""

    def __init__(
        self, start: Callable[[], Run], tolerance: Callable[[Clue], float], image_rows: Callable[[Case], Array | None]
    ) -> None:
        """`image_rows` gives the unchanged reference's, which the checks may have made already."""
        self._start, self._tolerance, self._image_rows = start, tolerance, image_rows
        self._pixels, self._features, self._logits = _Recent(8), _Recent(64), _Recent(128)
        self._distances: dict[tuple[Changes, Observation, Facet], Miss] = {}
        self._replies: dict[tuple[Changes, Observation], str] = {}
        self._prepared = _Recent(4)
        self.passes = 0
        """How often the language model has run."""

    @contextmanager
    def run(self, changes: Changes, seen: Observation | None = None) -> Iterator[Run]:
        """With the request that it is for, the tower runs only if a change bears on its output."""
        rows = None
        if seen and self._has_same_features(changes, seen):
            rows = self._features.made(seen.case, partial(self._image_rows, seen.case))
        with self._start() as run, torch.no_grad():
            if run.model.device.type != "cpu":
                run.enter_context(CheckedIndices())
            if rows is not None:
                _skip_tower(run, torch.from_numpy(rows))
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
        distance = self.distance(changes, clue)
        return distance if distance is BROKEN else Miss(distance.gap, distance.residual / self._tolerance(clue))

    def distance(self, changes: Changes, clue: Clue) -> Miss:
        """In the clue's own units."""
        if (key := (changes, clue.seen, clue.facet)) not in self._distances:
            try:
                with_nan = self._measure(changes, clue)
                residual = np.nan_to_num(with_nan, nan=FAR, posinf=FAR, neginf=-FAR).astype(np.float64)
                self._distances[key] = Miss(self.gap(changes, clue), residual)
            except Exception:
                self._distances[key] = BROKEN
        return self._distances[key]

    def reproduces(self, changes: Changes, seen: Observation) -> bool:
        """All that the subject showed of this request, up to rounding."""
        return all(self.miss(changes, clue).passes for clue in clues_in(seen, "file"))

    def prepared(self, changes: Changes, seen: Observation) -> Prepared:
        def prepare() -> Prepared:
            with self.run(changes) as run:
                return run.prepare(seen.request)

        return self._prepared.made((_of(changes, "image", "preprocess", "prompt", "vision", "splice"), seen), prepare)

    def has_shown_image_rows(self, changes: Changes, seen: Observation) -> bool:
        """Whether the prompt has as many as the subject's."""
        token_ids = self.prepared(changes, seen).token_ids
        with self.run(()) as run:
            return bool(token_ids.count(run.image_id) == np.sum(seen.shown["input_ids"] < 0))

    def reply(self, changes: Changes, seen: Observation) -> str:
        if (changes, seen) not in self._replies:
            self._replies[changes, seen] = self._reply(changes, seen)
        return self._replies[changes, seen]

    def _reply(self, changes: Changes, seen: Observation) -> str:
        """Greedy. One pass gives as much of it as is the subject's."""
        prepared = self.prepared(changes, seen)
        with self.run(changes, seen) as run:
            reply: list[int] = []
            run.prompt = prepared.token_ids
            for logits, token in zip(run.raw(run.logits(prepared, seen.reply)), [*seen.reply, None], strict=True):
                reply.append(int(run.scores(logits, prepared.token_ids, reply).argmax()))
                if reply[-1] != token or token in run.ends:
                    break
            texts = texts_of(run, run.generate(prepared, seen.budget, reply[: seen.budget]), False)
            return seen.answer.text if seen.answer and any(map(seen.says, texts)) else texts[0]

    def opening(self, changes: Changes, seen: Observation) -> tuple[int, float]:
        """The prompt's length and the first token's log-probability, as the script prints them."""
        prepared = self.prepared(changes, seen)
        with self.run(changes, seen) as run:
            first = run.reported(run.raw(run.logits(prepared, seen.reply))[0], prepared.token_ids, [])
            return len(prepared.token_ids), round(float(first.log_softmax(-1).max()), 4)

    def _measure(self, changes: Changes, clue: Clue) -> Array:
        seen, facet = clue.seen, clue.facet
        needs_prompt = facet != "text" or bool(_of(changes, "detokenize"))
        prepared = self.prepared(changes, seen) if needs_prompt else Prepared([], {})
        with self.run(changes, seen if facet in ("odds", "choices") else None) as run:
            run.prompt = prepared.token_ids
            return difference(run, prepared, clue)

    def _has_same_features(self, changes: Changes, seen: Observation) -> bool:
        if _of(changes, "vision", "projector", "splice") or not seen.case.has_images:
            return False
        sides = (changes, ()) if _of(changes, "image", "preprocess") else ()
        return len({_digest(self.prepared(side, seen).tensors) for side in sides}) <= 1

    def _remember(self, run: Run, changes: Changes) -> None:
        tower, logits = _of(changes, "vision", "projector"), run.logits
        tower += tuple(change for change in changes if "projector" in change.entry.stages[1:])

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
            decoder = tuple(
                change for change in _of(changes, "splice", "language") if change.entry.name != "logit-scale"
            )
            key = decoder, tower if prepared.tensors else (), _digest([prepared, reply])
            return self._logits.made(key, lambda: counted(prepared, reply))

        if run.image_processor:
            remembered(run.image_processor, "preprocess", self._pixels, _of(changes, "preprocess"))
        if hasattr(run.model.base_model, "get_image_features"):
            remembered(run.model.base_model, "get_image_features", self._features, tower)
        run.set(run, "logits", kept_logits)


def _skip_tower(run: Run, rows: Tensor) -> None:
    right = run.inputs

    def inputs(prepared: Prepared, reply: list[int]) -> dict[str, Any]:
        fits = prepared.token_ids.count(run.image_id) == len(rows)
        return right(Prepared(prepared.token_ids, {}) if fits else prepared, reply)

    def place(_table: Any, arguments: tuple[Tensor, ...], embeds: Tensor) -> Tensor:
        is_image = arguments[0] == run.image_id
        return embeds.masked_scatter(is_image[..., None], rows.to(embeds)) if is_image.sum() == len(rows) else embeds

    run.set(run, "inputs", inputs)
    run.enter_context(run.model.get_input_embeddings().register_forward_hook(place))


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
