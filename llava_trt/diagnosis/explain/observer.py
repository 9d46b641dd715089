"""The subject and the reference of a diagnosis, as the search needs them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from llava_trt.backends.hf.generic.inputs import with_image_processor
from llava_trt.backends.hf.resizers import torchvision_twin
from llava_trt.diagnosis.checks.study import Study, shown_before
from llava_trt.diagnosis.explain import catalogue  # noqa: F401
from llava_trt.diagnosis.explain.changed import ChangedReference
from llava_trt.diagnosis.explain.changes import ENTRIES, Changes, Entry
from llava_trt.diagnosis.explain.clues import TENSORS, Clue
from llava_trt.diagnosis.explain.derived import derived_entries
from llava_trt.diagnosis.explain.observations import Observation, observation
from llava_trt.diagnosis.explain.plain import Run
from llava_trt.diagnosis.explore.probes import Probe
from llava_trt.diagnosis.recording.replay import replay
from llava_trt.diagnosis.recording.routes import Flow, stored_features
from llava_trt.diagnosis.recording.sides import torch_model
from llava_trt.diagnosis.recording.spelling import spelling_of
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.verdict import judge
from llava_trt.dtypes import Array
from llava_trt.engine.model import Model
from llava_trt.numerics.floor import FAULT_MULTIPLE, NOISE_MULTIPLE
from llava_trt.requests.cases import Case

# Two libraries' resizes by the same filter differ by up to one step of 255.
RESIZE_TOLERANCE = 5e-3
FLOOR_MULTIPLE, CLOSER = 2, 10
_SAMPLING = {"repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "min_new_tokens"}


class _Images(Sequence[bytes]):
    """Read only when asked for."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = [case for case in cases if case.conversation().images]

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, at: Any) -> Any:
        return self._cases[at].conversation().images[0].data


class Observer:
    def __init__(self, study: Study, reference: Model) -> None:
        self.study, pipeline = study, reference.pipeline
        prompter: Any = pipeline.prompt
        processor, sampling = prompter.processor, study.reference.profile.sampling
        self.image_processor = copy.deepcopy(getattr(pipeline.preprocess, "image_processor", None))
        if self.image_processor:
            processor = with_image_processor(processor, self.image_processor)
        self.settings = {
            "template": prompter.template,
            "options": dict(getattr(pipeline.preprocess, "plain_options", None) or {}),
            "sampling": sampling.model_dump(include=_SAMPLING),
            "ends": list(sampling.eos_token_ids),
            "ground": "" if study.subject.drops_alpha else "white",
        }
        model = torch_model(reference)
        self.model_class = type(model).__name__
        self._model, self._processor = model, processor
        self._start = partial(Run, model, processor, self.settings)
        self._has_stored_features = True
        self._earlier = _Images(list(study.answers)[:256])
        self.changed = self.changed_after(self._earlier)
        self._spelling = spelling_of(reference.tokenizer)
        self._seen: dict[Case, Observation] = {}
        self._rounded: dict[Observation, Observation | None] = {}
        self.twins: dict[tuple[Probe, int], Case] = {}
        self.requests = 0
        """How many requests of our own the subject was sent."""

    @cached_property
    def every_entry(self) -> list[Entry]:
        with self._start() as run:
            return [*ENTRIES, *derived_entries(run)]

    @property
    def entries(self) -> list[Entry]:
        """A stage whose values were seen to agree cannot hold the bug."""
        entries, statuses, shows = self.every_entry, judge(self.study.found).stages, self.study.subject.shows
        if "logits" not in shows:
            same_ids = "input_ids" in shows and statuses["prompt"] == "agrees"
            return [one for one in entries if not (same_ids and one.stages == ("prompt",))]
        # Those entries change only the odds that a server reports.
        entries = [one for one in entries if not (one.stages == ("sampling",) and one.level == "words")]
        return [one for one in entries if any(statuses[stage] != "agrees" for stage in one.stages)]

    def look_closer(self) -> None:
        """For a fault that only many requests together have shown. Float32 often rounds far less than is allowed."""
        self._tolerances["odds"] /= CLOSER

    @cached_property
    def with_other_resizer(self) -> "Observer | None":
        """A fault can hide from the checks that the subject resizes with torchvision, which is no fault."""
        if not (self.study.resizer_is_open and (twin := torchvision_twin(self.image_processor))):
            return None
        other = copy.copy(self)
        other.image_processor, other.with_other_resizer, other._has_stored_features = twin, None, False
        other._start = partial(Run, self._model, with_image_processor(self._processor, twin), self.settings)
        other.changed = other.changed_after(self._earlier)
        return other

    def changed_after(self, earlier: Sequence[bytes]) -> ChangedReference:
        """For a subject that was sent these pictures before."""
        return ChangedReference(partial(self._start, earlier), self._tolerance, self._image_rows)

    def plain_model_agrees(self, case: Case) -> bool:
        """Whether transformers, with no change and none of our stages, gives the reference's reply."""
        baseline, plain = self.study.baseline, ChangedReference(self._start, self._usual_tolerance, lambda _: None)
        own = observation(self._spelling, case, baseline.budget(case), baseline.answers[case], {})
        return plain.reproduces((), own)

    def same_answer(self, changes: Changes, seen: Observation, reproduced: bool = False) -> bool:
        """Where the subject shows no answer, `reproduced` stands for it."""
        if not seen.answer:
            return reproduced
        case, scorer = seen.case, self.study.scorer
        return case.outcome(self.changed.reply(changes, seen), scorer) == case.outcome(seen.answer.text, scorer)

    def observe(self, case: Case) -> Observation:
        if case not in self._seen:
            study, is_row = self.study, case in self.study.baseline.answers
            self.requests += not is_row
            answer = study.answers.get(case) if is_row else study.alone(case)
            self._seen[case] = observation(self._spelling, case, study.baseline.budget(case), answer, self._shown(case))
        return self._seen[case]

    def _shown(self, case: Case) -> dict[str, Array]:
        """Only the tensors of stages that are at fault: to show the others would cost the subject time for nothing."""
        study = self.study
        wanted = [
            study.found.blames("prompt", "preprocess"),
            study.found.blames("image", "preprocess"),
            study.found.blames("vision", "projector"),
        ]
        points = [point for point, want in zip(TENSORS, wanted, strict=True) if want]
        return {
            point: np.concatenate([np.ravel(one["token_ids" if point == "input_ids" else "values"]) for one in records])
            for point, records in shown_before(study.subject, case, points, {}).items()
            if records and all(record.ok for record in records)
        }

    def rounded(self, seen: Observation) -> Observation | None:
        """As if transformers, in the subject's dtype, had given this reply. None without odds."""
        if seen not in self._rounded:
            self._rounded[seen], flow = None, Flow(seen.case, self.study.floors.side)
            tops = seen.answer.top[: len(seen.reply)] if seen.answer else []
            if tops and (rough := flow.side.run(replay, flow.prompt, flow.embeds, seen.reply, seen.budget)).ok:
                rows = [row[: len(theirs)] for row, theirs in zip(rough["top"], tops, strict=False)]
                self._rounded[seen] = replace(seen, answer=Answer(top=rows))
        return self._rounded[seen]

    def _tolerance(self, clue: Clue) -> float:
        """16-bit rounding differs from request to request, so it is measured on each one where that could decide."""
        usual, floors = self._usual_tolerance(clue), self.study.floors
        if not (clue.has_odds and floors.precision.is_narrow):
            return usual
        floor, plain = floors.top_deviation.value, self.changed.distance((), clue)
        if plain.gap or not floor < plain.size < FAULT_MULTIPLE * floor or not (rough := self.rounded(clue.seen)):
            return usual
        own = self.changed.distance((), clue._replace(seen=rough))
        return min(max(NOISE_MULTIPLE * own.size, floor), usual)

    def _usual_tolerance(self, clue: Clue) -> float:
        return self._tolerances.get(clue.facet, 1)

    @cached_property
    def _tolerances(self) -> dict[str, float]:
        study, odds = self.study, NOISE_MULTIPLE * self.study.floors.top_deviation.value
        tower = "image_embeds" in study.subject.shows and study.floors.of_span("image_embeds", {"pixel_values"})
        return {
            "pixel_values": RESIZE_TOLERANCE,
            "image_embeds": FLOOR_MULTIPLE * (tower.relative.value if tower else RESIZE_TOLERANCE),
            "odds": odds,
            # A choice lies between two likely tokens, and in 16 bits those move far less than the worst logit does.
            "choices": FLOOR_MULTIPLE * min(study.floors.logit_noise.value, odds),
        }

    def _image_rows(self, case: Case) -> Array | None:
        """Another model's decoder may take more of a picture than its rows."""
        reference = self.study.reference
        records = (
            stored_features(reference.side, case)
            if self._has_stored_features and reference.profile.facts.described
            else None
        )
        return np.concatenate([one["values"] for one in records]) if records else None
