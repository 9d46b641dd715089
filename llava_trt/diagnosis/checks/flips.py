"""Two sides' answers, row by row: which differ, by what margin, and whether the engine's are worse."""

import math
import zlib
from collections.abc import Mapping, Sequence

from llava_trt.diagnosis.asking.cases import Case, Scorer
from llava_trt.diagnosis.checks.partings import find_parting
from llava_trt.diagnosis.measurements import Flip, Measurements, Said
from llava_trt.diagnosis.recording.distances import answer_gap, lead_at, margins
from llava_trt.diagnosis.recording.sides import Unavailable
from llava_trt.diagnosis.recording.sketch import PIXEL_TOLERANCE, sketch_error
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.reference.baseline import Baseline
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.reference.floors import Floors
from llava_trt.diagnosis.stages import STAGES
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.diagnosis.wording import count, number, place
from llava_trt.multiple_choice.comparison import compare
from llava_trt.multiple_choice.questions import Question, Response
from llava_trt.multiple_choice.scoring import Results
from llava_trt.numerics.floor import NOISE_MULTIPLE, is_near_tie

CLOSEST_CALLS = 24
SUSPECTS = 4
_ACCURACY = ("questions", "accuracy_a", "accuracy_b", "right_to_wrong", "wrong_to_right", "p_value")
_LOOP_LENGTH, _LOOP_COMPRESSION = 40, 0.35

Answers = Mapping[Case, Answer]


def record_flips(
    reference: Reference,
    baseline: Baseline,
    floors: Floors,
    answers: Answers,
    scorer: Scorer | None,
    found: Measurements,
) -> list[Case]:
    expected = baseline.answers
    by_both = [case for case, answer in answers.items() if answer.error and expected[case].error]
    compared = [case for case in answers if case not in by_both]
    flipped = [case for case in compared if differs(case, expected[case], answers[case], scorer)]
    for case in flipped:
        row, answer = case.row, answers[case]
        sides = {"reference": _said(case, expected[case], None), "engine": _said(case, answer, scorer)}
        about = {"index": row.index, "question": row.question, "options": row.options, "answer": row.answer}
        close = margins(expected[case], answer, reference.text_of)._asdict()
        where = find_parting(reference, expected[case], answer)
        found.flips.append(Flip.model_validate({**about, **sides, **close, "parting": where}))
    found.answered, found.logit_noise = bool(answers), floors.logit_noise.value
    found.rows = len(compared) or len(baseline.cases)
    found.degenerate = [
        case.index for case in compared if is_degenerate(answers[case].text) and not is_degenerate(expected[case].text)
    ]
    if by_both:
        found.note(f"{_rows(by_both, expected)} left out, as both sides refused to answer.")
    if crashed := [case for case, answer in expected.items() if answer.crashed]:
        example = f"such as {crashed[0].index} ({expected[crashed[0]].error})"
        found.skip(f"{count(len(crashed), 'prompt')} that the reference failed on, {example}", essential=True)
    if silent := [case for case in baseline.cases if case not in answers]:
        found.skip(f"the answers to {count(len(silent), 'prompt')}, which the engine does not show", essential=True)
    found.uncompared = len(crashed) + len(silent)
    if flipped and {floors.precision.dtype, floors.precision.vision_dtype} != {"float32"}:
        _count_floor_flips(baseline, floors, found)
    return flipped


def record_refusals(subject: Runner, baseline: Baseline, answers: Answers, found: Measurements) -> None:
    """Rows that one side refused, and whose stages were therefore not compared. Each is a flip already."""
    flipped = {flip.index for flip in found.flips}
    if too_long := [case for case in baseline.too_long if case.index in flipped]:
        evidence = f"{count(len(too_long), 'prompt')} did not fit in the engine's {baseline.limit:,} tokens, such as "
        evidence += f"{too_long[0].index}. Give it room for longer prompts, or use smaller images."
        found.add(None, "refused rows", evidence, error=len(too_long))
    if taken := [case for case, answer in baseline.answers.items() if answer.error and case.index in flipped]:
        evidence = f"{_rows(taken, baseline.answers)} refused by the reference, and answered by the engine."
        found.add(None, "refused rows", evidence, error=len(taken))
    if "pipeline" not in subject.shows and (refused := [case for case, answer in answers.items() if answer.error]):
        found.add(None, "refused rows", f"{_rows(refused, answers)} refused by the engine.", error=len(refused))


def _rows(cases: Sequence[Case], answers: Answers) -> str:
    example = f"{cases[0].index}: {answers[cases[0]].error}"
    return f"1 prompt ({example}) was" if len(cases) == 1 else f"{len(cases):,} prompts (such as {example}) were"


def record_accuracy(
    questions: Sequence[Question], baseline: Baseline, answers: Answers, scorer: Scorer | None, found: Measurements
) -> None:
    """Only whole questions count, as in `compare`."""
    asked = {case.index for case in answers}
    whole = [question for question in questions if all(row.index in asked and row.answer for row in question.rows)]

    def results(side: Answers, scorer: Scorer | None) -> Results:
        letters = {case.index: Response(case.choice(side[case].text, scorer) or "") for case in answers}
        return Results(whole, letters)

    if whole:
        comparison = compare(results(baseline.answers, None), results(answers, scorer))
        names = {"accuracy_a": "reference", "accuracy_b": "engine"}
        found.accuracy = {names.get(name, name): comparison[name] for name in _ACCURACY}


def check_every_row(baseline: Baseline, floors: Floors, answers: Answers, found: Measurements) -> list[Case]:
    """Compare the inputs and the likeliest logits of all rows. Return the rows that deserve a closer look."""
    expected = baseline.answers
    seen = [case for case, answer in answers.items() if answer.inputs and not baseline.profile.in_one_piece]
    other_ids = [case for case in seen if answers[case].inputs != expected[case].inputs]
    other_pixels = [
        case for case in seen if sketch_error(expected[case].pixels, answers[case].pixels) > PIXEL_TOLERANCE
    ]
    if seen:
        differing = len({*other_ids, *other_pixels})
        evidence = f"Pixels, tiles or token ids differ on {differing:,} of {count(len(seen), 'prompt')}."
        found.add(None, "inputs of every row", evidence, error=differing, span=("image", "preprocess", "prompt"))
    noise = floors.logit_noise.value
    gaps = {case: gap for case in answers if (gap := answer_gap(expected[case], answers[case], noise)) is not None}
    widest = sorted(gaps, key=lambda case: -gaps[case])[:SUSPECTS]
    if widest:
        gap, floor = gaps[widest[0]], floors.logit_noise
        evidence = f"The likeliest logits move by up to {number(gap)} (rounding alone gives {number(floor.value)}), in "
        evidence += f"{place(widest[0].index)}."
        found.add(
            None, "logits of every row", evidence, error=gap, floor=floor, span=STAGES[: STAGES.index("detokenize")]
        )
    moved = [case for case in widest if floors.logit_noise.judge(gaps[case]) != "noise"]
    return [*other_ids[:SUSPECTS], *other_pixels[:SUSPECTS], *moved]


def is_degenerate(text: str) -> bool:
    """Broken characters, or a loop, which compresses far better than language does."""
    data = text.encode(errors="replace")
    loops = len(data) >= _LOOP_LENGTH and len(zlib.compress(data, wbits=-15)) < _LOOP_COMPRESSION * len(data)
    return loops or "\ufffd" in text[:-1]  # A reply that is cut short may end inside a character.


def differs(case: Case, expected: Answer, answer: Answer, scorer: Scorer | None = None) -> bool:
    return bool(answer.error or expected.error) or case.outcome(expected.text) != case.outcome(answer.text, scorer)


def _said(case: Case, answer: Answer, scorer: Scorer | None) -> Said:
    probabilities = {letter: math.exp(min(value, 0)) for letter, value in (answer.letters or {}).items()}
    return Said(
        text=answer.text, choice=case.choice(answer.text, scorer), error=answer.error, probabilities=probabilities
    )


def _count_floor_flips(baseline: Baseline, floors: Floors, found: Measurements) -> None:
    """Only close calls are asked again: no other answer can change by rounding."""
    answers = {case: baseline.answers[case] for case in baseline.cases}
    leads = {case: min(lead_at(said, at) for at in range(len(said.rivals))) for case, said in answers.items()}
    close = [case for case in leads if is_near_tie(leads[case], NOISE_MULTIPLE * floors.logit_noise.value)]
    closest = sorted(close, key=leads.__getitem__)[:CLOSEST_CALLS]
    asked = [case for case in baseline.cases if case in closest]
    try:
        rough = baseline.survey(floors.side, asked, "Asking the closest calls at the engine's precision")
    except Unavailable:
        return
    for answer in rough.values():
        floors.overflowed(answer.error)
    found.floor_flips = sum(differs(case, baseline.answers[case], rough[case]) for case in asked), len(asked)
