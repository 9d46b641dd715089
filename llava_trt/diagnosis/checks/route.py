"""The control of a swap. A subject may take given values by another route than requests, with other settings."""

from collections.abc import Collection, Iterable

from llava_trt.diagnosis.checks.study import Study, shown_before
from llava_trt.diagnosis.explore import probes
from llava_trt.diagnosis.recording.distances import answer_gap, lead_at, own_gap
from llava_trt.diagnosis.recording.routes import Flow, Values
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.stages import LINKS, upstream
from llava_trt.numerics.floor import FAULT_MULTIPLE, NoiseFloor, is_near_tie
from llava_trt.numerics.metrics import comparable_steps
from llava_trt.requests.cases import Case
from llava_trt.wording import listed

CONTROL_ROWS = 4


def route_obstacle(study: Study, given: Collection[str], cases: Iterable[Case]) -> str | None:
    """Why a reply to values at these points says nothing, if the subject's own do not give its own answers."""
    subject = study.subject
    points = upstream("logits", subject.takes.intersection(given))[1]
    if "pipeline" in subject.shows or not points:
        return None
    if points == ["image_embeds"] and "image_embeds" not in subject.shows:
        return _features_obstacle(study, cases)
    nouns = listed(LINKS[point].noun for point in points)
    for row in cases:
        budget = study.baseline.budget(row)
        case, own = _own_values(study, row, {*points, *subject.takes.intersection(given, ["input_ids"])})
        if not own.keys() >= set(points):
            return f"the engine does not show its own {nouns}, which would test the route that takes them"
        if not (reply := subject.reply(case, budget, own)).ok:
            return reply.obstacle
        handed, earlier = subject.answer(case, budget, own), study.answers.get(case)
        if handed and earlier and not earlier.error and row.outcome(earlier.text) == row.outcome(handed.text):
            continue
        if not (reply := subject.reply(case, budget)).ok:
            return reply.obstacle
        asked = subject.answer(case, budget)
        if asked and handed and row.outcome(asked.text) != row.outcome(handed.text) and not _tied(study, asked, handed):
            return f"the engine gives other answers when it is handed its own {nouns}"
    return None


def with_features(study: Study, case: Case, budget: int) -> Answer | None:
    """The subject's answer, given transformers' features of the pictures or the pixels that it shows."""
    flow = Flow(case, study.reference.side, shown_before(study.subject, case, ("rgb", "pixel_values"), {}))
    return study.subject.answer(case, budget, flow.at(["image_embeds"]))


def _features_obstacle(study: Study, cases: Iterable[Case]) -> str | None:
    """Its own features are hidden. But a broken route would give neither transformers' odds nor its own."""
    noise = study.floors.logit_noise
    for case in (case for case in cases if case.has_images):
        handed = with_features(study, case, study.baseline.budget(case))
        if handed is None or handed.error:
            return f"the engine does not take image features ({handed.error if handed else 'no reply'})"
        own = study.baseline.answers[case]
        expected = study.expected(case, own) or own
        drift = answer_gap(expected, handed, noise.value)
        if not _alike(case, expected, handed, drift, noise):
            asked = study.alone(case)
            moved = own_gap(asked, handed) if asked else None
            hardly = moved is not None and drift is not None and FAULT_MULTIPLE * moved < drift
            if not (hardly or (asked and _alike(case, asked, handed, moved, noise))):
                return "given transformers' image features, the engine answers like neither transformers nor itself"
    return None


def _alike(case: Case, first: Answer, second: Answer, gap: float | None, noise: NoiseFloor) -> bool:
    return case.outcome(first.text) == case.outcome(second.text) if gap is None else noise.judge(gap) != "fault"


def _own_values(study: Study, case: Case, points: Collection[str]) -> tuple[Case, Values]:
    """With no image, a subject's embeddings follow from its tokens, so it need not show them."""
    if "inputs_embeds" not in points or "inputs_embeds" in study.subject.shows:
        return case, shown_before(study.subject, case, points, {})
    case = probes.without_images(case)
    tokens = shown_before(study.subject, case, ["input_ids"], {})
    return case, tokens and Flow(case, study.reference.side, tokens).at(["input_ids", "inputs_embeds"])


def _tied(study: Study, first: Answer, second: Answer) -> bool:
    if not (first.token_ids and second.token_ids and first.top):
        return False
    step = min(comparable_steps(first.token_ids, second.token_ids), len(first.top)) - 1
    return is_near_tie(lead_at(first, step), study.floors.logit_noise.value)
