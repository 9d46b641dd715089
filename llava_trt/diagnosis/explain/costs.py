"""Which changed answers a cause accounts for.

They come back with its stages taken from the reference, or the reference changes them too when it is given the cause.
"""

from collections.abc import Collection, Sequence

from llava_trt.diagnosis.checks.route import CONTROL_ROWS, route_obstacle
from llava_trt.diagnosis.checks.study import Study, expected_answer, shown_before
from llava_trt.diagnosis.checks.token_edits import edits, spelt_out
from llava_trt.diagnosis.measurements import GENERATION_SETTINGS, Swap
from llava_trt.diagnosis.recording import language_steps as steps
from llava_trt.diagnosis.recording.distances import answer_gap
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.stages import INPUT_POINTS, LANGUAGE_STAGES, LINKS, STAGE_OF, STAGES, Stage, span_of, upstream
from llava_trt.diagnosis.verdict import Cause, Judged
from llava_trt.progress import progress
from llava_trt.requests.cases import Case, spread


class _CannotSwap(Exception):
    """The message says why."""


def count_restored(study: Study, judged: Judged) -> None:
    found, causes = study.found, judged.causes
    if not causes or not found.answered or (found.flips and not study.flipped):
        return
    spans: dict[str, Collection[Stage]] = {cause.stage: cause.stages for cause in causes}
    if len(causes) > 1:
        spans["all"] = [stage for cause in causes for stage in cause.stages]
    with progress("Swapping stages", len(spans)) as advance:
        for name, stages in spans.items():
            try:
                _Swap(study, judged, stages).record(name)
            except _CannotSwap as reason:
                which = "every faulty stage" if name == "all" else f"the {name} stage"
                found.skip(f"how many answers come back if transformers takes over {which}, as {reason}")
            advance(1)
    # Every swap runs each row alone and uncached. What that alone restores is batching's share, and no other's.
    by_batching = found.restored.get("batching", [])
    # Likewise, the reference's language model comes without whatever the engine's sampler does unasked.
    by_sampler = found.restored.get("sampling", []) if _disobeys(study) else []
    for name, restored in found.restored.items():
        others = by_batching * (name not in ("batching", "all")) + by_sampler * (name in LANGUAGE_STAGES)
        found.restored[name] = [index for index in restored if index not in others]


def _disobeys(study: Study) -> bool:
    """Whether the engine fails to keep to its own settings, so that new ones would not help."""
    return any(check.stage == "sampling" and check.name != GENERATION_SETTINGS for check in study.found.faults)


def count_reproduced(study: Study, causes: Sequence[Cause]) -> None:
    """For the flips that no swap and no named bug accounts for."""
    explained = {index for restored in study.found.restored.values() for index in restored}
    explained |= {index for bug in (study.found.search.bugs if study.found.search else ()) for index in bug.flips}
    for cause in sorted(causes, key=lambda cause: STAGES.index(cause.stage)):
        outputs = [point for point in INPUT_POINTS if STAGE_OF[point] in cause.stages and point in study.subject.shows]
        if not outputs or not set(cause.stages).isdisjoint(LANGUAGE_STAGES):
            continue
        for case in (case for case in study.flipped if case.index not in explained):
            own, got = study.baseline.answers[case], study.answers[case]
            answer = expected_answer(study.subject, case, study.baseline.budget(case), own, upstream(outputs[-1])[0])
            if answer and not got.error and case.outcome(answer.text) == case.outcome(got.text):
                study.found.reproduced.setdefault(cause.stage, []).append(case.index)
                explained.add(case.index)


class _Swap:
    """Where the subject cannot take a value back, the reference runs on, but only through stages that were compared."""

    def __init__(self, study: Study, judged: Judged, stages: Collection[Stage]) -> None:
        self._study, self._subject, self._reference = study, study.subject, study.reference
        self._stages = {*stages, *(LANGUAGE_STAGES if set(stages) & set(LANGUAGE_STAGES) else ())}
        blamed = {stage for cause in judged.causes for stage in cause.stages}
        compared = {stage for stage, status in judged.stages.items() if status != "not checked"}
        self._replaceable = self._stages | (compared - blamed)
        self._caveat = ""
        self._handed: Collection[str] = ()
        """The points at which the subject was given values."""

    def record(self, name: str) -> None:
        study, flipped = self._study, {flip.index for flip in self._study.found.flips}
        agreeing = [flow.case for flow in study.flows if flow.case.index not in flipped and flow.case in study.answers]
        cases = [case for case in study.baseline.cases if case in {*study.flipped, *agreeing}]
        if "sampling" in self._stages and "odds" in self._subject.shows and all(map(self._has_same_odds, cases)):
            self._replaceable |= set(span_of("logits", self._subject.shows))
        texts = self._texts(cases)
        if lacking := next((text for text in texts if text.unavailable), None):
            raise _CannotSwap(lacking.obstacle)
        scorer = None if "scoring" in self._stages else study.scorer
        right = {case for case, text in zip(cases, texts, strict=True) if study.agrees(case, text, scorer)}
        restored = [case for case in study.flipped if case in right]
        broken = [case for case in agreeing if case not in right]
        chosen = {*spread(cases, CONTROL_ROWS), *restored, *broken}
        controls = [case for case in reversed(cases) if case in chosen]  # The last pictures may still be in its cache.
        if obstacle := route_obstacle(study, self._handed, controls):
            raise _CannotSwap(obstacle)
        study.found.restored[name] = [case.index for case in restored]
        tried = {"flips": len(study.flipped), "agreeing": len(agreeing)}
        study.found.swaps[name] = Swap(**tried, broken=[case.index for case in broken], caveat=self._caveat)

    def _has_same_odds(self, case: Case) -> bool:
        """If so, the reference can stand in for the stages that the subject hides."""
        study, noise = self._study, self._study.floors.logit_noise
        expected = study.expected(case, study.baseline.answers[case])
        gap = answer_gap(expected, study.answers[case], noise.value) if expected else None
        return gap is not None and noise.judge(gap) == "noise"

    def _texts(self, cases: Sequence[Case]) -> list[Record]:
        """Point by point rather than row by row, so that two sides that do not fit together change places seldom."""
        takes, given = self._subject.takes, {case: dict[str, list[Record]]() for case in cases}
        carried: set[str] = set()
        fits_tokens = self._subject.subject.places_features and "image_embeds" in takes and "prompt" not in self._stages
        for point in (point for point in INPUT_POINTS if not (fits_tokens and point == "input_ids")):
            if STAGE_OF[point] in self._stages or carried.intersection(LINKS[point].inputs):
                for case, flow in self._flows(point, given).items():
                    light = point == "input_ids" and "pixel_values" not in self._subject.visible
                    given[case][point] = [self._reference.prompt_of(case)] if light else flow[point]
                carried |= {point} - takes
        if "batching" in self._stages and "requests" not in takes:
            raise _CannotSwap("the engine cannot be asked anything new")
        own_settings = "sampling" in takes and "sampling" not in self._stages
        settings = (self._study.pipeline if own_settings else self._reference).profile.sampling
        budget = self._study.baseline.budget
        by_reference = "language" in self._stages or "inputs_embeds" in carried
        if by_reference or ("sampling" in self._stages and "sampling" not in takes):
            self._require(*(() if "sampling" in takes else ["sampling"]))
            replies = [
                flow.side.run(steps.reply, flow.prompt, flow.embeds, self._study.baseline.sampling(case, settings))
                for case, flow in self._flows("logits", given).items()
            ]
        else:
            subject = self._subject.under(*self._variants())
            sampling = settings if "sampling" in takes else None
            replies = [subject.reply(case, budget(case), given[case], sampling=sampling) for case in cases]
            self._handed = given[cases[0]].keys() if cases else ()
            self._note_changes(replies, [given[case] for case in cases])
        if "detokenize" not in self._stages:
            return [self._subject.text(case, reply, settings) for case, reply in zip(cases, replies, strict=True)]
        if any(reply.ok and "token_ids" not in reply for reply in replies):
            raise _CannotSwap("the engine does not show its tokens")
        return [self._reference.side.run(steps.detokenize, reply, settings.stop) for reply in replies]

    def _flows(self, point: str, given: dict[Case, dict[str, list[Record]]]) -> dict[Case, Flow]:
        """The reference, ready to compute `point` from the subject's values."""
        known = {*self._subject.shows, *next(iter(given.values()), ())}
        self._require(*(["prompt"] if point == "input_ids" else span_of(point, known)))
        before, flows = upstream(point)[0][:-1], {}
        for case, values in given.items():
            shown = shown_before(self._subject, case, (source for source in before if source not in values), values)
            flows[case] = Flow(case, self._reference.side, values | shown)
        return flows

    def _require(self, *stages: Stage) -> None:
        if not self._replaceable.issuperset(stages):
            raise _CannotSwap("the engine cannot be given what transformers computes there")

    def _variants(self) -> list[str]:
        resample = "sampling" in self._stages and _disobeys(self._study) and "logits" in self._subject.shows
        return ["uncast"] * ("splice" in self._stages) + ["resampled"] * resample

    def _note_changes(self, replies: Sequence[Record], given: Sequence[dict[str, list[Record]]]) -> None:
        """A server may still add tokens of its own to those that it is given."""
        for reply, values in zip(replies, given, strict=True):
            if reply.ok and "ran" in reply and (left := edits(values["input_ids"][0]["token_ids"], reply["ran"])):
                spelt = spelt_out(left, self._reference.side, self._reference.side)
                self._caveat = f"Even when given those tokens, the engine {spelt}."
                return
