"""A mixture of experts in 16 bits. Rounding sends a few tokens to other experts, and their errors set the floor.

A fault of every token hides beneath that, so each reply's median token is also held against rounding's.
"""

from collections.abc import Mapping
from statistics import median

from llava_trt.diagnosis.checks.phrases import beside
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.measurements import Finding
from llava_trt.diagnosis.recording.distances import LogitDistance
from llava_trt.diagnosis.reference.baseline import Passage
from llava_trt.diagnosis.stages import Stage
from llava_trt.numerics.floor import NoiseFloor
from llava_trt.wording import amount, count

_FEWEST_TOKENS = 3


def median_token(study: Study, path: Stage, distances: Mapping[Passage, LogitDistance | None]) -> Finding | None:
    """None for any other model, and where rounding before the language model would be left out."""
    profile, facts = study.reference.profile, study.reference.profile.facts
    routed = any("expert" in key and value for key, value in facts.config.get("language", {}).items())
    alone = not study.subject.visible.isdisjoint({"inputs_embeds", "encoder_output"})
    alone |= not (facts.reads_images or facts.has_encoder)
    if not (routed and alone) or study.floors.precision.dtype == "float32" or profile.precision.is_narrow:
        return None
    pairs = []
    for passage, distance in distances.items():
        errors, rounding = (_in_reply(passage, one) for one in (distance, study.floors.of_passage(passage)))
        if min(len(errors), len(rounding)) >= _FEWEST_TOKENS:
            pairs.append((median(errors), NoiseFloor.of_relative_error(median(rounding), passage.length)))
    if not pairs:
        return None
    multiples = [floor.multiple(error) for error, floor in pairs]
    error, floor = pairs[multiples.index(max(multiples))]
    evidence = (
        f"In {count(len(pairs), 'reply', 'replies')}, the median token's {path} logits are off by up to "
        f"{amount(error)} {beside(error, floor.value)}."
    )
    return Finding(stage=path, name="median token", evidence=evidence, error=error, floor=floor, multiples=multiples)


def _in_reply(passage: Passage, distance: LogitDistance | None) -> list[float]:
    rows = zip(distance.positions, distance.rows, strict=True) if distance else ()
    return [error for position, error in rows if position >= passage.last]
