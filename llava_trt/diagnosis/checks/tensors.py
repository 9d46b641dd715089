"""The stages that agree up to rounding: tower, projector, embedding table, splice and the hand-over cast."""

import math
from functools import partial

import numpy as np

from llava_trt.diagnosis.checks.inputs import Pair, output_pairs
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.phrases import beside
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.measurements import Finding
from llava_trt.diagnosis.recording.distances import tensor_distance
from llava_trt.diagnosis.recording.input_steps import IMAGE
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.floors import SAMPLE, Floor
from llava_trt.diagnosis.stages import IMAGE_STAGES, INPUT_POINTS, LINKS, STAGE_OF, Span, span_of, within_rounding
from llava_trt.numerics.metrics import TensorError, tensor_error
from llava_trt.wording import amount, count, place

FLOAT16_MAX = float(np.finfo(np.float16).max)
POINTS = tuple(point for point in INPUT_POINTS if LINKS[point].comparison == "tensor")
_OVERFLOW_FIX = "These values do not fit float16. Compute this stage in float32 or bfloat16."


@check("the tensors", by_span=True)
def tensors(study: Study) -> None:
    subject = study.subject
    for point in (point for point in POINTS if STAGE_OF[point] not in study.found.absent):
        name = LINKS[point].noun
        if point not in subject.shows:
            if point not in ("text_embeds", "spliced"):  # Few engines keep these apart.
                study.lacks(name, f"shows {point}")
            continue
        pairs = output_pairs(study, point)[::-1] + (_swept(study) if point == "encoder_output" else [])
        if point == "spliced" and any(got.error for _, _, got in output_pairs(study, "text_embeds")):
            study.found.skip(f"{name}, as the engine gives no token embeddings", essential=True)
        elif pairs:
            compare(study, point, pairs)
        elif any(flow[point] for flow in study.flows):
            study.found.skip(f"{name}, which the reference could not make from the engine's own input", essential=True)


def compare(study: Study, point: str, pairs: list[Pair]) -> Finding | None:
    if floor := _floor(study, point, pairs):
        return _check(study, point, pairs, floor)
    study.found.skip(f"{LINKS[point].noun}, for which rounding could not be measured", essential=True)
    return None


def _swept(study: Study) -> list[Pair]:
    """The sweep hands the decoder the reference's states, and would pass an encoder that fails at length."""
    show = partial(study.subject.show, "encoder_output")
    return [(one.name, one.embeds, show(one.case, {"input_ids": [one.prompt]})[0]) for one in study.sweep]


def _floor(study: Study, point: str, pairs: list[Pair]) -> Floor | None:
    """More samples of rounding can only raise it, so they are taken only while a doubt is left."""
    errors, floor = [tensor_distance(expected, got) for _, expected, got in pairs], None
    for samples in (1, SAMPLE) if study.floors.precision.is_narrow else (0, SAMPLE):
        floor = study.floors.of_span(point, study.subject.visible, samples)
        if floor and all(floor.allows(error.relative, error.worst_row_error) for error in errors):
            break
    return floor


def find_joined_projector(study: Study) -> None:
    """A caller's tower may hold the projector, with a projector stage that only passes its rows on."""
    flow = next((flow for flow in study.flows if flow.case.has_images), None)
    if flow is None or not {"pipeline", "tower_output"} <= study.subject.shows:
        return
    given = flow.at(["pixel_values"])
    features, rows = (study.subject.show(point, flow.case, given)[0] for point in ("tower_output", "image_embeds"))
    if features.ok and rows.ok and np.array_equal(features["values"].ravel(), rows["values"].ravel()):
        study.pipeline.join_tower_and_projector()


def _span(study: Study, point: str, pairs: list[Pair], floor: Floor) -> Span:
    """Prompt embeddings hold image rows and text rows. If either kind agrees, so do the stages that only it has."""
    span = span_of(point, study.subject.visible)
    if point == "inputs_embeds" and len(span) > 1 and "input_ids" in study.subject.shows:
        prompts = {place(flow.case.index): study.align(flow, point).reference.prompt for flow in study.flows}
        for of_images, stages in ((True, IMAGE_STAGES), (False, ("language",))):
            errors = [_rows_error(prompts[where], expected, got, of_images) for where, expected, got in pairs]
            if floor.relative.judge(max(errors)) == "noise":
                span = tuple(stage for stage in span if stage not in stages)
    return tuple(stage for stage in span if stage not in study.found.absent)


def _rows_error(prompt: Record, expected: Record, got: Record, of_images: bool) -> float:
    if not got.ok or expected["values"].shape != got["values"].shape:
        return math.inf
    rows = (np.array(prompt["token_ids"]) == IMAGE) == of_images
    return tensor_error(expected["values"][rows], got["values"][rows]).relative if rows.any() else 0


def _check(study: Study, point: str, pairs: list[Pair], floor: Floor) -> Finding:
    name = LINKS[point].noun
    errors = [tensor_distance(expected, got) for _, expected, got in pairs]
    worst = max(range(len(pairs)), key=lambda at: errors[at].relative)
    worst_row = max(range(len(pairs)), key=lambda at: errors[at].worst_row_error)
    (where, expected, got), error, row = pairs[worst], errors[worst], errors[worst_row]
    peak = max(float(np.abs(expected["values"]).max()) for _, expected, _ in pairs)
    figures = {
        "norm ratio": error.norm_ratio,
        "worst row": row.worst_row_error,
        "non-finite values": sum(error.non_finite for error in errors),
        "float16 headroom": FLOAT16_MAX / peak if peak else math.inf,
    }
    if got.error:
        evidence = f"For {where}, the engine gave no {name}: it raised {got.error}."
    elif (shape := list(got["values"].shape)) != (wanted := list(expected["values"].shape)):
        evidence = f"For {where}, the {name} have shape {shape}, and the reference's {wanted}."
    elif error.non_finite:
        evidence = f"For {where}, the {name} hold {count(error.non_finite, 'NaN or infinite value')}."
    else:
        evidence = _account(name, error, where, floor, row, pairs[worst_row][0])
    fix = None
    if not floor.relative.usable:
        evidence += " transformers overflows at this precision too."
        fix = study.advice("overflow", _OVERFLOW_FIX)
    judged = floor.applied(error.relative, row.worst_row_error)
    found = study.found.add(STAGE_OF[point], name, evidence, figures=figures, fix=fix, **judged)
    if found.unsettled:
        found.span = _span(study, point, pairs, floor)
        found.stage = "vision" if "vision" in found.span else found.stage
    else:
        found.span = within_rounding(span_of(point, study.subject.visible))
    return found


def _account(name: str, error: TensorError, where: str, floor: Floor, row: TensorError, row_of: str) -> str:
    if not error.relative:
        return f"The {name} are equal."
    text = f"The {name} are off by {amount(error.relative)} in {where}"
    text += f" {beside(error.relative, floor.relative.value)}"
    if abs(error.norm_ratio - 1) > max(error.relative / 2, 1e-3):
        text += f", and their norm is {error.norm_ratio:.3f} times the reference's"
    if row.worst_row_error > 3 * error.relative:
        text += f"; position {row.worst_row} of {row_of} is off by {amount(row.worst_row_error)}"
    return text + "."
