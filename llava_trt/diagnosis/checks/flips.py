"""Two sides' answers, row by row: which differ, by what margin, and whether the engine's are worse."""

import math
import zlib
from collections.abc import Mapping, Sequence

from llava_trt.diagnosis.checks.partings import find_parting
from llava_trt.diagnosis.checks.worth import worth
from llava_trt.diagnosis.measurements import Flip, Measurements, Said
from llava_trt.diagnosis.recording.distances import answer_gap, margins, shared_steps
from llava_trt.diagnosis.recording.sketch import PIXEL_TOLERANCE, sketch_error
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.reference.baseline import Baseline
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.reference.floors import Floors
from llava_trt.diagnosis.stages import STAGES
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.multiple_choice.comparison import compare
from llava_trt.multiple_choice.scoring import Results
from llava_trt.numerics.floor import least_seen
from llava_trt.requests.cases import Case, Scorer
from llava_trt.requests.questions import Question, Response
from llava_trt.wording import count, number, place

SUSPECTS = 4
_ACCURACY = ("questions", "accuracy_a", "accuracy_b", "right_to_wrong", "wrong_to_right", "p_value")
_LOOP_LENGTH, _LOOP_COMPRESSION = 40, 0.35

Answers = Mapping[Case, Answer]


def comparable(subject: Runner, baseline: Baseline, answers: Answers, found: Measurements) -> dict[Case, Answer]:
    """The answers that can be compared. A request that failed is no changed answer, and rules out a pass.

    Only a model in this process keeps its failures, since the stage that raises can be run alone.
    """
    expected, in_process = baseline.answers, "pipeline" in subject.shows

    def set_aside(cases: Sequence[Case], what: str, said: Answers, fix: str = "") -> None:
        if cases:
            example = f"such as {cases[0].index}: {said[cases[0]].error}" if said else f"such as {cases[0].index}"
            found.skip(f"{count(len(cases), 'prompt')} {what} ({example}{fix})", essential=True)
            found.uncompared += len(cases)

    by_both = [case for case, answer in answers.items() if answer.error and expected[case].error]
    if by_both:
        example = f"such as {by_both[0].index}: {expected[by_both[0]].error}"
        found.note(f"Both sides refused {count(len(by_both), 'prompt')} ({example}).")
        found.left_out += len(by_both)
    unanswered = [case for case, said in expected.items() if said.error and case not in by_both]
    set_aside(unanswered, "that the reference failed on", expected)
    room = "; give it room for longer prompts, or use smaller images"
    set_aside(baseline.too_long, f"too long for the engine's {baseline.limit:,} tokens", {}, room)
    failed = [case for case in baseline.cases if case in answers and answers[case].error and not in_process]
    set_aside(failed, "that the engine failed on", answers)
    set_aside([case for case in baseline.cases if case not in answers], "whose answer the engine does not show", {})
    if found.left_out > len(expected) - len(by_both):
        found.skip(f"most of the data, as {count(found.left_out, 'request')} had to be left out", essential=True)
    elif found.left_out:
        found.skip(f"{count(found.left_out, 'request')} that had to be left out")
    kept = {case: answers[case] for case in baseline.cases if case in answers and case not in failed}
    wanted = baseline.profile.reads_images and (found.needs_pictures or any(case.has_images for case in expected))
    found.needs_pictures = wanted and not any(case.has_images for case in kept or baseline.cases)
    return kept


def record_flips(
    reference: Reference,
    baseline: Baseline,
    floors: Floors,
    answers: Answers,
    scorer: Scorer | None,
    found: Measurements,
) -> list[Case]:
    expected = baseline.answers
    flipped = [case for case in answers if differs(case, expected[case], answers[case], scorer)]
    for case in flipped:
        row, answer = case.row, answers[case]
        sides = {"reference": _said(case, expected[case], None), "engine": _said(case, answer, scorer)}
        about = {"index": row.index, "question": row.question, "options": row.options, "answer": row.answer}
        close = margins(expected[case], answer, reference.text_of)._asdict()
        where = find_parting(reference, expected[case], answer)
        found.flips.append(Flip.model_validate({**about, **sides, **close, "parting": where}))
    found.answered, found.logit_noise = bool(answers), floors.logit_noise.value
    found.rows = len(answers) or len(baseline.cases)
    found.degenerate = [
        case.index for case in answers if is_degenerate(answers[case].text) and not is_degenerate(expected[case].text)
    ]
    return flipped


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
        multiples, span = [one / floor.value for one in gaps.values()], STAGES[: STAGES.index("detokenize")]
        judged = {"error": gap, "floor": floor, "multiples": multiples, "worst_row": (gap, floor)}
        found.add(None, "logits of every row", evidence, span=span, **judged)
        # A gap is larger than the typical error behind it, so this errs on the modest side.
        shared = [_start(expected[case], shared_steps(expected[case], answers[case], noise)) for case in gaps]
        found.evidence = worth(shared, least_seen(multiples) * floor.value)
    moved = [case for case in widest if floors.logit_noise.judge(gaps[case]) != "noise"]
    return [*other_ids[:SUSPECTS], *other_pixels[:SUSPECTS], *moved]


def _start(answer: Answer, steps: int) -> Answer:
    return Answer(top=answer.top[:steps])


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
