"""Exploring sees only replies, so what it finds in an encoder-decoder model may lie on either side."""

from llava_trt.diagnosis.checks.inputs import Pair
from llava_trt.diagnosis.checks.study import Study, shown_before
from llava_trt.diagnosis.checks.tensors import compare
from llava_trt.diagnosis.measurements import Tried
from llava_trt.diagnosis.recording.routes import Flow

_POINT = "encoder_output"


def place_conditions(study: Study) -> None:
    """The encoder is cleared of a failing condition only if its output agrees on that request."""
    for tried in study.found.conditions if study.reference.profile.facts.has_encoder else ():
        if tried.status != "differs" or {"splice", "language", "prefill"}.isdisjoint(tried.span):
            continue
        span = tuple(stage for stage in tried.span if stage not in study.found.absent) or ("language",)
        pair = _states(study, tried)
        found = pair and compare(study, _POINT, [pair])
        tried.span = (*span, "encoder") if not found else ("encoder",) if found.unsettled else span


def _states(study: Study, tried: Tried) -> Pair | None:
    if tried.name not in study.triggers:
        return None
    case = study.triggers[tried.name].case(0)
    shown = shown_before(study.subject, case, ("input_ids", _POINT), {})
    got = shown.pop(_POINT, None)
    (expected,) = Flow(case, study.reference.side, shown)[_POINT]
    return (f"the request with {tried.name}", expected, got[0]) if got and got[0].ok and expected.ok else None
