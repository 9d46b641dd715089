"""The checks, the cheapest first. It goes on after a finding, since faults come in pairs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from llava_trt.diagnosis.checks import (
    controls,
    declared,
    decoding,
    divergence,
    flips,
    injection,
    inputs,
    language,
    layers,
    odds,
    prompts,
    state,
    tensors,
    text,
    weights,
)
from llava_trt.diagnosis.checks.needs import Check, list_gaps
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.options import DiagnoseOptions
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.reference.baseline import Baseline, Passage
from llava_trt.diagnosis.reference.floors import SAMPLE, Floors
from llava_trt.diagnosis.stages import IMAGE_STAGES, INPUT_POINTS, STAGES
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.errors import UserError
from llava_trt.progress import progress
from llava_trt.requests.cases import Case, Scorer, spread
from llava_trt.requests.questions import Question
from llava_trt.wording import count

# With any of these in view, each flipped row has tensors to compare.
_TENSORS = {*INPUT_POINTS, "logits"} - {"input_ids"}


def all_checks(briefly: bool = False) -> dict[str, Sequence[Check]]:
    """`briefly` leaves out those that take long and seldom give the first finding."""
    first = {
        "Comparing configs and weights": (declared.config, declared.settings, weights.weights),
        "Comparing each stage's output": (
            inputs.images,
            prompts.tokens,
            prompts.counts,
            prompts.counts_with_pictures,
            tensors.tensors,
        ),
        "Comparing logits": (language.logits, language.tokens, decoding.image_files, odds.odds),
        "Checking the sampler and the text": (text.sampler, text.choices, text.detokenizer, text.scorer),
    }
    later = {
        "Running each side again": (controls.reference, controls.repeat),
        "Checking penalties, batches and caches": (
            text.processed_logits,
            state.extra_outputs,
            state.batches,
            state.caches,
            state.rows_alone,
        ),
        "Comparing layers": (layers.tower_layers, layers.decoder_layers),
        "Injecting embeddings": (injection.injection,),
    }
    return {**first, **({} if briefly else later)}


def record_reference(
    baseline: Baseline, precision: Precision, sweep: bool, visible: frozenset[str], briefly: bool = False
) -> tuple[list[Flow], Floors, list[Passage]]:
    """All that the diagnosis of a healthy subject needs of the reference, in one visit."""
    flows = baseline.follow(baseline.controls if visible & _TENSORS else baseline.controls[:SAMPLE], visible)
    if not flows:
        baseline.side.holder.get()  # If it cannot run here, this says why.
        error = baseline.error_in(baseline.controls[0])
        raise UserError(
            f"The reference answers, but fails when it is run stage by stage ({error}). Check the checkpoint."
        )
    floors, first = Floors(baseline, flows, precision), flows[0]
    passages = baseline.sweep(first) if sweep else []
    with progress("Recording the reference's layers"):
        for passage in passages:
            floors.of_passage(passage)
        for point in (point for point in tensors.POINTS if point in visible and precision.is_narrow):
            floors.of_span(point, visible, 1)
        if "rgb" in visible and any(flow["rgb"] for flow in flows):
            inputs.decode_probes(baseline.side)
        if not briefly:
            if "decoder_layers" in visible:
                layers.record_decoder(baseline, floors, first)
            controls.second_run(baseline, first)
        text.known_texts(baseline)
    return flows, floors, passages


def examine(
    subject: Runner,
    cases: Sequence[Case],
    questions: Sequence[Question],
    precision: Precision,
    options: DiagnoseOptions,
    scorer: Scorer | None,
    found: Measurements,
    announce: Callable[[], None],
    briefly: bool = False,
) -> Study:
    """`announce` is called after each check."""
    reference = subject.reference
    by_length = options.sweep and _sweeps_embeddings(subject)
    if "requests" not in subject.takes and not options.controls:  # Someone chose each of its requests.
        options = options.model_copy(update={"controls": len(cases)})
    baseline = Baseline(reference, cases, options, subject.subject.max_seq_len or reference.profile.max_positions)
    flows, floors, sweep = record_reference(baseline, precision, by_length, subject.visible, briefly)
    if by_length and not sweep:
        found.skip("the sweep, which the traces lack", essential=True)
    if subject.subject.rounds_activations and not briefly:
        floors.rounded_activations()  # While the reference is loaded.
    answers = flips.comparable(subject, baseline, _survey(subject, baseline), found)
    flipped = flips.record_flips(reference, baseline, floors, answers, scorer, found)
    flips.record_accuracy(questions if found.earlier is None else [], baseline, answers, scorer, found)
    suspects = flips.check_every_row(baseline, floors, answers, found)

    chosen = spread(flipped, options.max_flips)
    by_stage = chosen if subject.visible & _TENSORS else []
    followed = {flow.case for flow in flows}
    if more := [case for case in dict.fromkeys([*by_stage, *suspects]) if case not in followed]:
        flows += baseline.follow(more, subject.visible)
    followed = {flow.case for flow in flows} | set(chosen).difference(by_stage)
    found.followed = [
        case.index for case in dict.fromkeys([*(flow.case for flow in flows), *chosen]) if case in followed
    ]
    if left := [case for case in flipped if case not in followed]:
        reason = "raise --max-flips" if len(flipped) > options.max_flips else "the traces lack them"
        found.skip(f"{count(len(left), 'changed answer')}, stage by stage ({reason})")
    if not reference.profile.reads_images:
        found.absent += IMAGE_STAGES
    if subject.subject.runs_alone:
        found.absent.append("batching")
    if not reference.profile.facts.has_encoder:
        found.absent.append("encoder")
    elif "inputs_embeds" not in subject.visible:
        found.absent.append("splice")
    if (beams := reference.profile.facts.generation.get("num_beams") or 1) > 1:
        found.note(f"The checkpoint asks for {beams} beams. The diagnosis is greedy, and keeps its other settings.")
        found.skip(f"the search with {beams} beams, as the diagnosis is greedy")

    looked_into = [case for case in flipped if case in followed]
    differ = bool(flipped) or any(check.unsettled for check in found.checks)
    study = Study(reference, subject, found, baseline, floors, answers, looked_into, flows, sweep, scorer, differ)
    tensors.find_joined_projector(study)
    for label, checks in all_checks(briefly).items():
        with progress(label, len(checks), counts=True) as advance:
            for one in checks:
                one(study)
                announce()
                advance(1)
    if reference.profile.reads_images and not any(flow.case.has_images for flow in flows):
        _check_own_picture(study, options)
    if options.allow_kl is not None:
        found.divergence = divergence.mean_kl(study)
    list_gaps(study)
    for gap in subject.subject.gaps():
        found.skip(gap)
    return study


def close_study(study: Study) -> None:
    """Add what the subject has to say of all that it was asked."""
    subject, found = study.subject, study.found
    shows_odds = "logits" in subject.shows or any(answer.top for answer in study.answers.values())
    found.shown = sorted(subject.shows - {"odds"} | ({"odds"} if shows_odds else set()))
    found.lapsed = bool(lapses := subject.lapses)
    if lapses and not any(lapses[0] in gap for gap in found.unmeasured):
        found.skip(f"what some requests would have shown, as they failed ({lapses[0]})", essential=True)
    found.advice = {stage: advice for stage in STAGES if (advice := subject.subject.advice.get(stage))}
    found.notes += subject.subject.notes()


def _check_own_picture(study: Study, options: DiagnoseOptions) -> None:
    """No prompt that was followed has a picture. That will do only if the user had no interest in pictures."""
    subject, found = study.subject, study.found
    wanted = found.needs_pictures or ("pipeline" in subject.shows and study.pipeline.has_callers_code)
    if wanted and "requests" in subject.takes and "inputs_embeds" in subject.shows:
        with suppress(UserError):  # The reference cannot run here, or the picture does not fit.
            baseline = Baseline(study.reference, probes.about(pictures.plain())[:1], options, study.baseline.limit)
            flows = baseline.follow(baseline.cases, subject.visible)
            floors = Floors(baseline, flows, study.floors.precision)
            pictured = replace(study, baseline=baseline, floors=floors, flows=flows)
            for one in (tensors.find_joined_projector, inputs.images, tensors.tensors):
                one(pictured)
            return found.note("No prompt that was compared has a picture, so the image stages got one of our own.")
    asked_about_ours = "odds" in subject.shows and "requests" in subject.takes
    essential = found.needs_pictures and not asked_about_ours
    found.unvouched += IMAGE_STAGES
    return found.skip("the image stages, as no prompt that was compared has a picture", essential)


def _sweeps_embeddings(subject: Runner) -> bool:
    if "requests" not in subject.takes:
        raise UserError("--sweep needs an engine that can be asked something new. Leave it out.")
    return "inputs_embeds" in subject.takes and not subject.shows.isdisjoint({"pipeline", "logits"})


def _survey(subject: Runner, baseline: Baseline) -> dict[Case, Answer]:
    """Of every row, since a row that only one side takes is a difference."""
    cases, answers = [case for case, answer in baseline.answers.items() if not answer.crashed], {}
    with progress("Asking the engine", len(cases), counts=True) as advance:
        for case, answer in zip(cases, subject.survey(cases, baseline.budget), strict=True):
            if answer is not None:
                answers[case] = answer
            advance(1)
    refuses = "pipeline" not in subject.shows and not subject.subject.lapses()
    if answers and refuses and all(answer.error for answer in answers.values()):
        raise UserError(
            f"{subject.subject.name} answered no request ({next(iter(answers.values())).error}). See its log."
        )
    return answers
