"""What the checks of one diagnosis share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

from llava_trt.diagnosis.explore.probes import Probe
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import shared_columns
from llava_trt.diagnosis.recording.routes import Flow, Values
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.baseline import Baseline, Passage
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.reference.floors import Floors
from llava_trt.diagnosis.stages import INPUT_POINTS, upstream
from llava_trt.diagnosis.subjects.pipeline import PipelineSubject
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.dtypes import Array
from llava_trt.requests.cases import Case, Scorer

Result = TypeVar("Result")


class Aligned(NamedTuple):
    """Both sides on the same inputs."""

    given: Values
    """The reference's values, for the subject."""
    reference: Flow
    """The reference, from the subject's values where the subject cannot be given its own."""


def shown_before(subject: Runner, case: Case, points: Iterable[str], given: Values) -> dict[str, list[Record]]:
    """The subject's values at those of the points that it shows for this case."""
    found = {point: subject.show(point, case, given) for point in points if point in subject.shows}
    return {point: records for point, records in found.items() if not any(one.unavailable for one in records)}


def expected_answer(subject: Runner, case: Case, budget: int, own: Answer, points: Iterable[str]) -> Answer | None:
    """The reference's answer from the subject's values at these points. `own` is its answer from its own values."""
    reference, known = subject.reference, shown_before(subject, case, points, {})
    if "input_ids" in known and known["input_ids"][0].digest == reference.prompt_of(case).digest:
        del known["input_ids"]
    if not known:
        return own
    flow = Flow(case, reference.side, known)
    answer = reference.side.run(language_steps.answer, case, flow.prompt, flow.embeds, budget)
    return Answer(**answer.fields) if answer.ok and not answer["error"] else None


@dataclass
class Meeting:
    """All that a check needs if it runs no model."""

    reference: Reference
    subject: Runner
    found: Measurements

    @property
    def pipeline(self) -> PipelineSubject:
        """For the checks that need one."""
        return cast(PipelineSubject, self.subject.subject)


@dataclass
class Study(Meeting):
    baseline: Baseline
    floors: Floors
    answers: dict[Case, Answer]
    """The subject's, to the rows that both sides were asked."""
    flipped: list[Case]
    """The flipped rows that are looked into."""
    flows: list[Flow]
    """The reference's, for the controls first, and then the rows that flipped or look suspect."""
    sweep: list[Passage]
    scorer: Scorer | None
    rows_differ: bool
    """Some row's answer, inputs or likeliest logits are not the reference's."""
    lacking: list[tuple[str, str, bool]] = field(default_factory=list)
    triggers: dict[str, Probe] = field(default_factory=dict)
    """The failing requests that exploring has found, by condition."""
    ignored: Sequence[str] = ()
    resizer_is_open: bool = False
    """The user chose none, and the subject may have either."""
    claimed: set[int] = field(default_factory=set)
    """The places in `found.checks` of the findings of those checks that have ended."""
    _results: dict[object, Any] = field(default_factory=dict, init=False)

    def once(self, work: Callable[["Study"], Result]) -> Result:
        if work not in self._results:
            self._results[work] = work(self)
        return cast(Result, self._results[work])

    def lacks(self, what: str, need: str, essential: bool = False) -> None:
        self.lacking.append((what, need, essential))

    def parts(self) -> "list[Study]":
        """One for each set of values that the subject shows, since that decides what a span holds."""
        subject, groups = self.subject, dict[frozenset[str], list[Flow]]()
        for flow in self.flows:
            groups.setdefault(subject.shows - subject.subject.shows_for(flow.case), []).append(flow)
        if not any(groups):
            return [self]
        return [replace(self, subject=replace(subject, lacks=lacks), flows=flows) for lacks, flows in groups.items()]

    def advice(self, topic: str, general: str) -> str:
        """In the subject's own terms, if it has any."""
        return self.subject.subject.advice.get(topic, general)

    @cached_property
    def language_flows(self) -> list[Flow]:
        """Those whose embeddings the subject's language model can be given."""
        if "spliced" not in self.subject.takes:
            return self.flows
        casts = {flow: self.subject.show("inputs_embeds", flow.case, flow.at(["spliced"]))[0] for flow in self.flows}
        return [flow for flow in self.flows if not casts[flow].error]

    @property
    def pipeline_flows(self) -> list[Flow]:
        """What to give the language stage of a pipeline: the reference's embeddings if it takes them, else its own."""
        if "inputs_embeds" in self.subject.takes:
            return self.language_flows
        return [Flow(flow.case, self.pipeline.side) for flow in self.flows]

    @cached_property
    def columns(self) -> Array:
        return shared_columns(
            self.reference.profile, self.pipeline.profile if "pipeline" in self.subject.shows else None
        )

    def align(self, flow: Flow, point: str) -> Aligned:
        """On the way to `point`, the subject is given all that it takes, and the reference all else that it shows."""
        before = upstream(point)[0][:-1]
        given = flow.at(source for source in before if source in self.subject.takes)
        shown = shown_before(self.subject, flow.case, (source for source in before if source not in given), given)
        return Aligned(given, Flow(flow.case, self.reference.side, {**given, **shown}) if shown else flow)

    def expected(self, case: Case, own: Answer) -> Answer | None:
        """What the reference answers from all that the subject shows of its own way to the language model."""
        return expected_answer(self.subject, case, self.baseline.budget(case), own, INPUT_POINTS)

    def alone(self, case: Case, given: Values | None = None) -> Answer | None:
        return self.subject.answer(case, self.baseline.budget(case), given)

    def agrees(self, case: Case, text: Record, scorer: Scorer | None = None) -> bool:
        return text.ok and case.outcome(text["text"], scorer) == case.outcome(self.baseline.answers[case].text)
