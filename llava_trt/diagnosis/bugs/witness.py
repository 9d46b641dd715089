"""The subject and the reference of a diagnosis, as the search needs them."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from llava_trt.backends.hf.generic.inputs import with_image_processor
from llava_trt.diagnosis.bugs.probes import Probe
from llava_trt.diagnosis.bugs.sightings import Sighting, sighting
from llava_trt.diagnosis.bugs.steps import Run
from llava_trt.diagnosis.bugs.trials import TENSORS, Trials
from llava_trt.diagnosis.checks.study import Study, shown_before
from llava_trt.diagnosis.recording.distances import shared_steps
from llava_trt.diagnosis.recording.sides import torch_model
from llava_trt.diagnosis.recording.spelling import spelling_of
from llava_trt.diagnosis.reference import probes
from llava_trt.dtypes import Array
from llava_trt.engine.model import Model
from llava_trt.numerics.floor import NOISE_MULTIPLE
from llava_trt.requests.cases import Case

# Two libraries' resizes by the same filter differ by up to one step of 255.
PIXEL_TOLERANCE = 5e-3
FLOOR_MULTIPLE = 2
_SAMPLING = {"repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "min_new_tokens"}


class _Images(Sequence[bytes]):
    """Read only when asked for."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = [case for case in cases if case.conversation().images]

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, at: Any) -> Any:
        return self._cases[at].conversation().images[0].data


class Witness:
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
        self._start = partial(Run, model, processor, self.settings)
        self.trials = self.trials_after(_Images(list(study.answers)[:256]))
        self._spelling = spelling_of(reference.tokenizer)
        self._seen: dict[Case, Sighting] = {}
        self.twins: dict[tuple[Probe, int], Case] = {}
        self.requests = 0
        """How many requests of our own the subject was sent."""

    def trials_after(self, earlier: Sequence[bytes]) -> Trials:
        """For a subject that was sent these pictures before."""
        return Trials(partial(self._start, earlier), self._tolerances)

    def own(self, case: Case) -> Sighting:
        """The reference's."""
        baseline = self.study.baseline
        return sighting(self._spelling, case, baseline.budget(case), baseline.answers[case], {})

    def sighting(self, case: Case) -> Sighting:
        if case not in self._seen:
            study, is_row = self.study, case in self.study.baseline.answers
            self.requests += not is_row
            answer = study.answers.get(case) if is_row else study.alone(case)
            self._seen[case] = sighting(self._spelling, case, study.baseline.budget(case), answer, self._shown(case))
        return self._seen[case]

    def _shown(self, case: Case) -> dict[str, Array]:
        """Only the tensors of stages that are at fault: to show the others would cost the subject time for nothing."""
        study = self.study
        wanted = [
            study.at_fault("prompt", "preprocess"),
            study.at_fault("image", "preprocess"),
            study.at_fault("vision", "projector"),
        ]
        points = [point for point, want in zip(TENSORS, wanted, strict=True) if want]
        return {
            point: np.concatenate([np.ravel(one["token_ids" if point == "input_ids" else "values"]) for one in records])
            for point, records in shown_before(study.subject, case, points, {}).items()
            if records and all(record.ok for record in records)
        }

    @cached_property
    def _tolerances(self) -> dict[str, float]:
        study = self.study
        tower = "image_embeds" in study.subject.shows and study.floors.of_span("image_embeds", {"pixel_values"})
        return {
            "pixel_values": PIXEL_TOLERANCE,
            "image_embeds": FLOOR_MULTIPLE * (tower.relative.value if tower else PIXEL_TOLERANCE),
            "odds": NOISE_MULTIPLE * max(self._typical_rounding(), study.floors.logit_noise.minimum),
            "choices": FLOOR_MULTIPLE * max(study.probe_floor.value, study.floors.logit_noise.value),
        }

    def _typical_rounding(self) -> float:
        """By the search's own measure. The most that rounding moves any one logit would hide a wrong token."""
        study, sizes = self.study, [0.0]
        cases = probes.standard(study.reference)
        exact, rough = (probes.answers(side, cases) for side in (study.reference.side, study.floors.side))
        for own, other in ((exact[case], rough[case]) for case in cases if exact[case].top and rough[case].top):
            steps = shared_steps(own, other)
            differences = np.array(own.top[:steps]) - np.array(other.top[:steps])
            sizes.append(float(np.sqrt(differences.var(axis=1).mean())))
        return max(sizes)
