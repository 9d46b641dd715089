"""Inside the tower and the decoder: the first layer that leaves the noise, and whether plain attention cures it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llava_trt.diagnosis.checks import declared, language, tensors, weights
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.measurements import Curve
from llava_trt.diagnosis.recording import input_steps, language_steps
from llava_trt.diagnosis.recording.distances import layer_distances, logit_distance, tensor_distance
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.sides import Side, Step
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.baseline import Baseline, Passage
from llava_trt.diagnosis.reference.floors import Floors
from llava_trt.diagnosis.stages import Stage
from llava_trt.diagnosis.subjects.pipeline import plain_attention
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.numerics.floor import NoiseFloor, first_gravest
from llava_trt.wording import amount

CURVE_TITLE = "Error by layer: {}"


@dataclass(frozen=True)
class Stack:
    """The tower or the decoder, and one input to it."""

    stage: Stage
    name: str
    taps: Step
    inputs: tuple[Any, ...]
    shown: Callable[[Runner], Record]
    first: int
    """The number of its first tap. Layers count from 0, as in weight names, so the tower's embeddings are -1."""
    positions: int = 0

    def record(self, reference: Side, floors: Floors) -> tuple[Record, Record]:
        return reference.run(self.taps, *self.inputs), floors.side.run(self.taps, *self.inputs)


def _tower(flow: Flow, pixels: Record) -> Stack:
    def shown(subject: Runner) -> Record:
        return subject.show("tower_layers", flow.case, {"pixel_values": [pixels]})[0]

    return Stack("vision", "tower", input_steps.tower_taps, (pixels,), shown, -1)


def _decoder(passage: Passage) -> Stack:
    def shown(subject: Runner) -> Record:
        return subject.show("decoder_layers", passage.case, passage.given, **passage.in_one_pass)[0]

    return Stack("language", "decoder", language_steps.decoder_taps, passage.inputs, shown, 0, passage.length)


def record_decoder(baseline: Baseline, floors: Floors, flow: Flow) -> None:
    _decoder(baseline.brief(flow)).record(baseline.side, floors)


def record_tower(baseline: Baseline, floors: Floors, flows: Sequence[Flow]) -> None:
    if images := [(flow, pixels) for flow in flows for pixels in flow["pixel_values"]]:
        _tower(*images[0]).record(baseline.side, floors)


def _tower_drifts(study: Study) -> bool:
    findings = [found for one in (declared.config, weights.weights, tensors.tensors) for found in one(study)]
    return any(found.stage and found.unsettled and "vision" in found.stages for found in findings)


@check("the tower's layers")
def tower_layers(study: Study) -> None:
    subject = study.subject
    point = "tower_output" if "tower_output" in subject.shows else "image_embeds"
    flows = [flow for flow in study.flows if flow.case.has_images]
    if not flows:
        return
    if "tower_layers" not in subject.shows or "pixel_values" not in subject.takes or point not in subject.shows:
        study.lacks("the tower's layers", "shows tower_layers")
        return
    if not _tower_drifts(study):  # They cost three more passes, and can only say where an error starts.
        return

    def errors(flow: Flow, runner: Runner = subject) -> list[float]:
        shown = runner.show(point, flow.case, flow.at(["pixel_values"]))
        return [tensor_distance(*pair).relative for pair in zip(flow[point], shown, strict=True)]

    images = [(flow, at, error) for flow in flows for at, error in enumerate(errors(flow))]
    flow, at, _ = max(images, key=lambda image: image[2])
    stack = _tower(flow, flow["pixel_values"][at])
    _check_layers(study, [stack, _tower(flows[0], flows[0]["pixel_values"][0])], drifts=True)

    def error(own: bool) -> float | None:
        if own:
            return errors(flow, subject.under("plain attention"))[at]
        got = Flow(flow.case, _plainly(study), flow.at(["pixel_values"]))[point][at]
        return tensor_distance(flow[point][at], got).relative if got.ok else None

    if floor := study.floors.of_span(point, subject.visible):
        _check_attention(study, stack, error, floor.relative)


@check("the decoder's layers", "shows decoder_layers", "takes inputs_embeds")
def decoder_layers(study: Study) -> None:
    if not study.language_flows:
        return
    brief, furthest = study.baseline.brief(study.language_flows[0]), language.furthest_passage(study)
    # A fault that any input shows is placed without another pass over a long prompt.
    is_long = furthest is not None and furthest.length > 2 * brief.length
    passage = brief if furthest is None or (is_long and _has_faulty_layer(study, _decoder(brief))) else furthest
    _check_layers(study, [_decoder(passage), _decoder(brief)], furthest is not None)
    if furthest and _runs_in_transformers(study):
        passage = furthest  # Only logits that were off can be cured.

    def error(own: bool) -> float | None:
        if own:
            subject = study.subject.under("plain attention")
            (logits,) = subject.show("prompt_logits", passage.case, passage.given, **passage.in_one_pass)
        else:
            logits = _plainly(study).run(language_steps.prefill_path, *passage.inputs)
        distance = logits.ok and logit_distance(passage.expected, [(logits, range(passage.length))], study.columns)
        return distance.relative if distance else None

    if furthest:
        _check_attention(study, _decoder(passage), error, study.floors.language(passage.length).relative)


def _plainly(study: Study) -> Side:
    return study.reference.side.under("plain attention", plain_attention)


def _runs_in_transformers(study: Study) -> bool:
    return "pipeline" in study.subject.shows and study.pipeline.profile.is_transformers


def _errors(study: Study, stack: Stack) -> tuple[list[float], list[NoiseFloor]]:
    """For each layer. Empty if a side cannot supply them."""
    (expected, rough), got = stack.record(study.reference.side, study.floors), stack.shown(study.subject)
    if not (expected.ok and rough.ok and got.ok):
        return [], []
    floors = [NoiseFloor.of_relative_error(error, stack.positions) for error in layer_distances(expected, rough)]
    return layer_distances(expected, got), floors


def _has_faulty_layer(study: Study, stack: Stack) -> bool:
    return any(floor.judge(error) == "fault" for error, floor in zip(*_errors(study, stack), strict=False))


def _check_layers(study: Study, choices: list[Stack], drifts: bool) -> None:
    """Uses the first of `choices` that the reference can supply."""
    supplied = (one for one in choices if all(taps.ok for taps in one.record(study.reference.side, study.floors)))
    stack = next(supplied, choices[-1])
    (errors, floors), got = _errors(study, stack), stack.shown(study.subject)
    if not errors:
        study.found.skip(f"the {stack.name}'s layers" + (f" ({got.error})" if got.error else ""))
        return
    study.found.curves.append(
        Curve(
            title=CURVE_TITLE.format(stack.name),
            x_label="layer",
            y_label="worst row's error",
            series={"engine": list(enumerate(errors, stack.first))},
            floor=list(enumerate((floor.value for floor in floors), stack.first)),
        )
    )
    if drifts:
        _name_the_layer(study, stack, errors, floors, len(got["values"]))


def _name_the_layer(study: Study, stack: Stack, errors: list[float], floors: list[NoiseFloor], layers: int) -> None:
    at = first_gravest([floor.judge(error) for floor, error in zip(floors, errors, strict=False)])
    if at is None:
        rest = "choice of feature layer, its final norm" if stack.first else "final norm, its head"
        evidence = f"Every {stack.name} layer agrees, which leaves its {rest}, or a kernel that taps turn off."
        if layers != len(floors):
            evidence = f"The {stack.name}'s layers agree, but the engine runs {layers + stack.first} of them and the "
            evidence += f"reference {len(floors) + stack.first}."
        study.found.add(stack.stage, "first layer", evidence, error=1, decisive=False)
        return
    layer = at + stack.first
    where = "its patch embeddings" if layer < 0 else f"layer {layer}"
    evidence = f"The {stack.name}'s error starts in {where}{', counting from 0' * (layer > 0)}."
    study.found.add(stack.stage, "first layer", evidence, error=errors[at], floor=floors[at], decisive=False)


def _check_attention(study: Study, stack: Stack, error_of: Callable[[bool], float | None], floor: NoiseFloor) -> None:
    """An engine's kernels are compiled in. The control then shows what a change of kernel does to the reference."""
    own = _runs_in_transformers(study)
    error = error_of(own)
    if error is None or not own:
        study.found.skip(f"the engine's {stack.name} with plain attention")
    if error is None:
        return
    cured, fix = floor.judge(error) == "noise", None
    if own and cured:
        evidence = f"With plain attention the {stack.name} agrees, so its attention kernel is at fault."
        fix = "Use attn_implementation='sdpa' or 'eager' until the kernel is fixed."
    elif own:
        evidence = f"With plain attention it is still off by {amount(error)}, so the kernel is not the whole cause."
    else:
        evidence = f"With plain attention in place of its fused kernel, the reference moves by {amount(error)}."
    study.found.add(stack.stage, "plain attention", evidence, error=own or not cured, decisive=False, fix=fix)
