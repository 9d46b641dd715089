"""The images, which must agree exactly: as they are decoded, and as pixel tensors."""

from collections.abc import Callable, Iterator

import numpy as np

from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.diagnosis.recording import input_steps
from llava_trt.diagnosis.recording.distances import pixel_gaps
from llava_trt.diagnosis.recording.sides import Side
from llava_trt.diagnosis.recording.sketch import PIXEL_TOLERANCE
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.stages import LINKS, STAGE_OF, span_of
from llava_trt.wording import count, number, place, share

# Where it comes from, the reference's output, and the subject's on the same input.
Pair = tuple[str, Record, Record]


def output_pairs(study: Study, point: str) -> list[Pair]:
    """Each distinct value at a point. Rows that share an image give it once."""
    return list({(pair[1].digest, pair[2].digest, pair[2].error): pair for pair in _pairs(study, point)}.values())


def _pairs(study: Study, point: str) -> Iterator[Pair]:
    # All of the subject's first, so that two sides that do not fit together change places once.
    aligned = [study.align(flow, point) for flow in reversed(study.flows)]
    shown = [study.subject.show(point, flow.case, given) for given, flow in aligned]
    for (_, flow), records in zip(aligned, shown, strict=True):
        for expected, got in zip(flow[point], records, strict=True):
            if expected.ok and not got.unavailable:
                yield place(flow.case.index), expected, got


def decode_probes(side: Side) -> list[Record]:
    return [side.run(input_steps.decode, file) for file, _ in pictures.disguises()]


@check("the images")
def images(study: Study) -> None:
    if not any(flow.case.has_images for flow in study.flows):
        return
    for point, difference in (("rgb", _image_difference), ("pixel_values", _pixel_difference)):
        if point not in study.subject.shows:
            study.lacks(LINKS[point].noun, f"shows {point}")
        elif pairs := output_pairs(study, point)[::-1] + (_disguised(study) if point == "rgb" else []):
            _compare(study, point, pairs, difference)
        else:
            study.found.skip(f"{LINKS[point].noun}, which the two sides did not both make from the same input")


def _disguised(study: Study) -> list[Pair]:
    if "requests" not in study.subject.takes:
        return []
    files = [file for file, _ in pictures.disguises(study.subject.drops_alpha)]
    shown = [study.subject.show("rgb", probes.about(file)[0])[0] for file in files]
    pairs = zip((file.name for file in files), decode_probes(study.reference.side), shown, strict=False)
    return [pair for pair in pairs if pair[1].ok and not pair[2].unavailable]


def _compare(study: Study, point: str, pairs: list[Pair], difference: Callable[[Record, Record], str | None]) -> None:
    noun = LINKS[point].noun
    problems = [
        (where, problem)
        for where, expected, got in pairs
        if (problem := f"the engine raised {got.error}" if got.error else got.ok and difference(expected, got))
    ]
    evidence = f"The {noun} are equal ({len(pairs)} compared)."
    if problems:
        where, problem = problems[0]
        evidence = f"The {noun} differ in {len(problems)} of {len(pairs)} compared. For {where}, {problem}."
    study.found.add(STAGE_OF[point], noun, evidence, error=len(problems), span=span_of(point, study.subject.visible))


def _image_difference(expected: Record, got: Record) -> str | None:
    reference, engine = expected["values"], got["values"]
    if reference.shape != engine.shape:
        sizes = [" x ".join(map(str, (*image.shape[1::-1], *image.shape[2:]))) for image in (engine, reference)]
        return f"the engine decodes {sizes[0]} values and the reference {sizes[1]}"
    gaps = np.abs(reference.astype(np.int16) - engine)
    return f"{share(np.mean(gaps > 0))} of the values differ, by up to {gaps.max()} of 255" if gaps.any() else None


def _pixel_difference(expected: Record, got: Record) -> str | None:
    reference, engine = expected["values"], got["values"]
    if reference.shape != engine.shape:
        if reference.ndim != 4 or engine.ndim != 4:
            return f"the engine's have shape {list(engine.shape)} and the reference's {list(reference.shape)}"
        tiles = [
            f"{count(len(side), 'tile')} of {' x '.join(map(str, side.shape[2:]))}" for side in (engine, reference)
        ]
        return f"the engine makes {tiles[0]} and the reference {tiles[1]}"
    if expected["layout"] != got["layout"] and not got.fields.get("borrowed_layout"):
        return f"the engine's width, height and grid are {got['layout']} and the reference's {expected['layout']}"
    gaps = pixel_gaps(reference, engine)
    if gaps.max() <= PIXEL_TOLERANCE:
        return None
    differing = float(np.mean(gaps > PIXEL_TOLERANCE))
    return f"{share(differing)} of the values differ, by up to {number(float(gaps.max()))}"
