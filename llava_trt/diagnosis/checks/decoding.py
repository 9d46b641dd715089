"""How a subject reads image files, told from its replies alone: it is compared with itself on pairs of files."""

import math

from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.diagnosis.recording.distances import own_gap
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.reference.baseline import probe_answers
from llava_trt.diagnosis.stages import IMAGE_STAGES, in_order
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.numerics.floor import FAULT_MULTIPLE, NoiseFloor
from llava_trt.vision.pixels import ImageFile
from llava_trt.wording import number

Replies = list[Answer]
IGNORED, STALE = "ignored image", "stale image"


@check("ignored images, EXIF rotation and transparency", "takes requests", "shows logits or odds", unless="shows rgb")
def image_files(study: Study) -> None:
    if not study.reference.profile.reads_images:
        return
    flat, drawing = ask(study.subject, pictures.flat()), ask(study.subject, pictures.plain())
    if error := _error(flat + drawing):
        study.found.skip(f"our own images, as a request failed ({error})", essential=True)
        return
    if not all(answer.top for answer in flat + drawing):
        study.found.skip("ignored images, EXIF rotation and transparency, as the replies had no log-probabilities")
        return
    repeat = gap_between(drawing, ask(study.subject, pictures.plain(), "again"))
    rounding = study.floors.of_probes(probes.about(pictures.plain()))
    # The same pixels leave no room for rounding, so here the floor is what a repeat shows.
    floor = NoiseFloor(0, max(rounding.value / FAULT_MULTIPLE, rounding.minimum))
    if floor.judge(repeat) != "noise":
        floor = rounding
    if floor.judge(repeat) != "noise" or not _reference_tells_apart(study, pictures.flat(), floor):
        study.found.skip("ignored images, EXIF rotation and transparency, which the probes cannot tell from noise")
    elif floor.judge(gap_between(flat, drawing)) == "noise":
        _blame_ignoring(study)
    elif _confuses_images_of_one_size(study, drawing, floor):
        # Where the size decides the number of tokens, that alone tells two sizes apart.
        blame = _blame_cache if flat[0].prompt_tokens == drawing[0].prompt_tokens else _blame_ignoring
        blame(study)
    else:
        for disguised, plain in pictures.disguises(study.subject.drops_alpha):
            _compare(study, disguised, plain, floor)
        if study.rows_differ:
            _compare(study, *pictures.compressed(), rounding)


def _confuses_images_of_one_size(study: Study, drawing: Replies, floor: NoiseFloor) -> bool:
    twin = pictures.disguises()[-1][1]
    replies = ask(study.subject, twin)
    same = all(answer.top for answer in replies) and floor.judge(gap_between(drawing, replies)) == "noise"
    return same and _reference_tells_apart(study, twin, floor)


def _blame_ignoring(study: Study) -> None:
    evidence = "The engine gives the same reply to two different images, so it ignores them or reuses one."
    span = in_order([*IMAGE_STAGES, "splice", "batching", *(() if "input_ids" in study.subject.shows else ["prompt"])])
    study.found.add("image", IGNORED, evidence, error=1, span=span)


def _blame_cache(study: Study) -> None:
    evidence = "The engine tells images of two sizes apart, but gives the same reply to two images of one size."
    fix = study.advice("batching", "Turn the image cache off for now, and key it on the image's content.")
    study.found.add("batching", STALE, evidence, error=1, fix=fix)


def _compare(study: Study, disguised: ImageFile, plain: ImageFile, floor: NoiseFloor) -> None:
    name, first, second = disguised.name, ask(study.subject, disguised), ask(study.subject, plain)
    if not _error(first + second) and floor.judge(gap_between(first, second)) != "noise":
        # At first only one of the two files meets a warm prompt cache, and that alone can move logits.
        again = ask(study.subject, disguised, "again"), ask(study.subject, plain, "again")
        if _error(again[0] + again[1]) or gap_between(*again) < gap_between(first, second):
            first, second = again
    if error := _error(first + second):
        study.found.skip(f"{name}, as a request failed ({error})", essential=True)
    elif not all(answer.top for answer in first + second):
        study.found.skip(f"{name}, as the replies had no log-probabilities")
    elif floor.judge(gap := gap_between(first, second)) == "noise":
        # That is no comparison with the reference, so it does not vouch for the stage.
        evidence = f"The engine answers {name} as it does a plain copy."
        study.found.add("image", name, evidence, error=gap, floor=floor, decisive=False)
    else:
        evidence = f"The engine answers {name} otherwise than a plain copy of the same pixels"
        evidence += f": its logits move by {number(gap)}." if math.isfinite(gap) else "."
        fix = pictures.JPEG_FIX if disguised is pictures.compressed()[0] else None
        study.found.add("image", name, evidence, error=gap, floor=floor, fix=fix, files="unusual")


def _reference_tells_apart(study: Study, other: ImageFile, floor: NoiseFloor) -> bool:
    groups = probes.about(other), probes.about(pictures.plain())
    known = probe_answers(study.reference.side, [case for group in groups for case in group])
    return bool(known) and floor.judge(gap_between(*([known[case] for case in group] for group in groups))) == "fault"


def ask(subject: Runner, image: ImageFile, *variants: str) -> Replies:
    subject = subject.under(*variants)
    return [subject.answer(case, probes.NEW_TOKENS) or Answer(error="no reply") for case in probes.about(image)]


def _error(replies: Replies) -> str | None:
    return next((answer.error for answer in replies if answer.error), None)


def gap_between(first: Replies, second: Replies) -> float:
    """With no odds to compare, other words are a difference, and the same words are no proof of anything."""
    pairs = list(zip(first, second, strict=True))
    gaps = [gap for pair in pairs if (gap := own_gap(*pair)) is not None]
    return max(gaps) if gaps else math.inf if any(one.text != two.text for one, two in pairs) else 0
