"""The noise floors: the same steps on the same inputs, by transformers at the engine's precision."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import (
    LogitDistance,
    answer_gap,
    deviations,
    logit_distance,
    tensor_distance,
)
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.sides import Side, torch_model
from llava_trt.diagnosis.recording.survey import top_logprobs
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.baseline import Baseline, Passage, probe_answers
from llava_trt.diagnosis.stages import INPUT_POINTS, upstream
from llava_trt.engine.model import Model
from llava_trt.errors import NumericalError, UserError
from llava_trt.numerics.floor import MIN_RELATIVE_ERROR, NoiseFloor, typical
from llava_trt.progress import progress
from llava_trt.requests.cases import Case

SAMPLE = 3
# A trained tower has a few patches that magnify rounding, and the sample's images may hold none of them.
TOWER_ROW_MULTIPLE = 10
_OVERFLOWED = LogitDistance([], [], math.inf, math.inf, 0, math.inf, 1)


@dataclass(frozen=True)
class Floor:
    relative: NoiseFloor
    worst_row: NoiseFloor

    @classmethod
    def of(cls, errors: Sequence[tuple[float, float]], positions: int = 0) -> "Floor":
        """From each sample's relative error and worst row."""
        return cls(*(NoiseFloor.of_relative_error(max(column), positions) for column in zip(*errors, strict=True)))

    @classmethod
    def of_tower(cls, errors: Sequence[tuple[float, float]]) -> "Floor":
        floor = cls.of(errors)
        return cls(floor.relative, NoiseFloor(floor.worst_row.measured, TOWER_ROW_MULTIPLE * floor.relative.value))

    def allows(self, relative: float, worst_row: float) -> bool:
        return self.relative.judge(relative) == "noise" and self.worst_row.judge(worst_row) != "fault"

    def applied(self, relative: float, worst_row: float) -> dict[str, Any]:
        """The fields by which a `Finding` is judged."""
        return {"error": relative, "floor": self.relative, "worst_row": (worst_row, self.worst_row)}


class Floors:
    def __init__(self, baseline: Baseline, flows: Sequence[Flow], precision: Precision) -> None:
        self.precision = precision = precision.against(baseline.profile)
        self.side = baseline.side.under(precision.name, precision.applied)
        self._baseline, self._flows = baseline, flows[:SAMPLE]
        self._distances: dict[Passage, LogitDistance | None] = {}
        passages = [baseline.passage(flow) for flow in self._flows]
        with progress("Measuring what rounding alone does"):
            self.samples = [sample for passage in passages if (sample := self.of_passage(passage))]
            if not self.samples:
                raise UserError(
                    f"The traces have no measure of rounding for {precision.name}, and the reference cannot run here. "
                    "Record them again with the engine's --dtype, --vision-dtype and --embeds-dtype."
                )
            self._whole = self.samples + self._from_pixels(passages)
        minimum = MIN_RELATIVE_ERROR * max(sample.largest_logit for sample in self._whole)
        self.logit_noise = NoiseFloor(max(sample.largest_change for sample in self._whole), minimum)
        """The largest change in one logit."""

    @cached_property
    def top_deviation(self) -> NoiseFloor:
        """The usual change in a reply's likeliest logits, which are all that a server shows."""
        sizes = [0.0]
        for flow in self._flows:
            passage = self._baseline.passage(flow)
            source = Flow(flow.case, self.side) if self.precision.tower_is_narrow else flow
            rough = self.side.run(language_steps.prefill_path, source.prompt, source.embeds, passage.token_ids)
            if rough.ok:
                tops = (top_logprobs(one["logits"][-len(passage.token_ids) :]) for one in (passage.expected, rough))
                sizes.append(typical(deviations(*tops)))
        return NoiseFloor(max(sizes), self.logit_noise.minimum)

    def of_span(self, point: str, visible: Collection[str], samples: int = SAMPLE) -> Floor | None:
        """For a tensor that is computed from the nearest visible points. None if it cannot be measured here.

        With no samples, it is the least that counts as rounding.
        """
        passed, errors = upstream(point, visible)[0], []
        inputs = [source for source in upstream(point)[0] if source not in passed]
        for flow in [flow for flow in self._flows if flow[point]][:samples]:
            rough = self._rough(Flow(flow.case, self.side, flow.at(inputs)), passed)
            pairs = zip(flow[point], rough[point], strict=True)
            errors += [tensor_distance(*pair) for pair in pairs if not pair[1].unavailable]
        floor_of = Floor.of_tower if "tower_output" in passed else Floor.of
        sizes = [(error.relative, error.worst_row_error) for error in errors] if samples else [(0.0, 0.0)]
        return floor_of(sizes) if sizes else None

    def of_passage(self, passage: Passage) -> LogitDistance | None:
        """None if the reference cannot measure it here."""
        if passage not in self._distances:
            self._distances[passage] = self._distance(passage, self.side, passage.prompt, passage.embeds)
        return self._distances[passage]

    def language(self, positions: int, own: LogitDistance | None = None, with_tower: bool = False) -> Floor:
        samples = [*(self._whole if with_tower else self.samples), *filter(None, [own])]
        return Floor.of([(sample.relative, sample.worst_row) for sample in samples], positions)

    def of_probes(self, cases: Sequence[Case]) -> NoiseFloor:
        """For the gap between two answers' likeliest logits, measured in that way on these requests of our own."""
        expected, rough = (probe_answers(side, cases) for side in (self._baseline.side, self.side))
        gaps = [
            math.inf if self.overflowed(rough[case].error) else answer_gap(expected[case], rough[case]) or 0
            for case in rough
            if case in expected and not expected[case].error
        ]
        return NoiseFloor(max(gaps), self.logit_noise.minimum) if gaps else self.logit_noise

    def rounded_activations(self) -> LogitDistance | None:
        """What rounding each product's input to 8 bits does to the reference. It magnifies any other rounding."""
        passage = self._baseline.passage(self._flows[0])
        side = self._baseline.side.under("with 8-bit activations", _rounding_activations)
        return self._distance(passage, side, passage.prompt, passage.embeds)

    def overflowed(self, error: str | None) -> bool:
        """Overflow is a result: nothing is then known to be noise. Any other failure leaves no floor to judge by."""
        if error and not error.startswith(NumericalError.__name__):
            raise UserError(
                f"transformers failed while measuring rounding for {self.precision.name} ({error}). "
                "Run the reference with --device cpu, or record its traces elsewhere with --record-only."
            )
        return error is not None

    def _from_pixels(self, passages: Sequence[Passage]) -> list[LogitDistance]:
        """A 16-bit tower's rounding reaches the logits too."""
        if not self.precision.tower_is_narrow:
            return []
        roughs = [self._rough(Flow(flow.case, self.side), INPUT_POINTS) for flow in self._flows]
        pairs = zip(passages, roughs, strict=True)
        return list(filter(None, (self._distance(one, self.side, two.prompt, two.embeds) for one, two in pairs)))

    def _rough(self, flow: Flow, points: Iterable[str]) -> Flow:
        for record in (record for point in points for record in flow[point]):
            self.overflowed(record.error)
        return flow

    def _distance(self, passage: Passage, side: Side, prompt: Record, embeds: Record) -> LogitDistance | None:
        rough = side.run(language_steps.prefill_path, prompt, embeds, passage.token_ids)
        if rough.blocked or self.overflowed(rough.error):
            return _OVERFLOWED
        return logit_distance(passage.expected, [(rough, range(passage.length))]) if rough.ok else None


@contextmanager
def _rounding_activations(model: Model) -> Iterator[Model]:
    from llava_trt.backends.hf.precision import rounded_inputs

    with rounded_inputs(torch_model(model), "int4", None):
        yield model
