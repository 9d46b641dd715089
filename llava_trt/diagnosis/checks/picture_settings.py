"""transformers has two resizers, and its own loader drops alpha. A subject that does as it can is not at fault."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from PIL import Image, ImageOps

from llava_trt.diagnosis.checks.decoding import ask, gap_between
from llava_trt.diagnosis.checks.dtype import SAME_ODDS, odds_gap
from llava_trt.diagnosis.checks.study import shown_before
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.options import Resizer
from llava_trt.diagnosis.recording.distances import pixel_gaps
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.sketch import PIXEL_TOLERANCE
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.subjects.pipeline import PipelineSubject
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.numerics.floor import FAULT_MULTIPLE, NOISE_MULTIPLE
from llava_trt.requests.cases import Case
from llava_trt.vision.pixels import ImageFile

ROWS = 3


def with_same_settings(subject: Runner, cases: list[Case], resizer: Resizer | None, found: Measurements) -> Runner:
    reference = subject.reference
    found.reference_kind, found.reference_settings = reference.kind, reference.sentences
    if not reference.profile.reads_images:
        return replace(subject, reference=with_resizer(reference, resizer))
    if not isinstance(subject.subject, PipelineSubject) or subject.subject.has_callers_code:
        twin = replace(subject, reference=_resizing_with_torchvision(reference, required=False))
        if resizer is None and _fits_better(twin, subject, cases):
            resizer = "torchvision"
        transparent = any(_is_transparent(file) for case in cases for file in case.conversation().images)
        if "requests" in subject.takes and _drops_alpha(subject, transparent):
            subject = replace(subject, drops_alpha=True)
            if transparent:  # Otherwise the usual traces will do.
                reference = replace(reference, side=reference.side.under("dropping alpha", _dropping_alpha))
    name = "torchvision" if resizer == "torchvision" else "Pillow"
    alpha = (
        "drops alpha, as the engine and transformers' own loader do"
        if subject.drops_alpha
        else "lays transparency on white"
    )
    found.environment["reference"] = {**found.environment["reference"], "resizing with": name}
    found.reference_settings += f" It resizes with {name}, applies a picture's EXIF rotation, and {alpha}."
    return replace(subject, reference=with_resizer(reference, resizer))


def with_resizer(reference: Reference, resizer: Resizer | None) -> Reference:
    if resizer and not reference.profile.reads_images:
        raise UserError("This model reads no images, so --resizer cannot apply. Leave it out.")
    return _resizing_with_torchvision(reference, required=True) if resizer == "torchvision" else reference


def _fits_better(twin: Runner, subject: Runner, cases: Sequence[Case]) -> bool:
    if "requests" in subject.takes:
        cases = probes.about(pictures.plain())
    cases = [case for case in cases if case.conversation().images]
    cases = sorted(cases, key=lambda case: "pixel_values" not in subject.subject.shows_for(case))[:ROWS]
    if "pixel_values" in subject.shows:
        return _pixel_gap(subject, cases) > PIXEL_TOLERANCE >= _pixel_gap(twin, cases)
    gives_odds = "requests" in subject.takes and not subject.shows.isdisjoint({"odds", "logits"})
    gap = odds_gap(subject, cases) if gives_odds else math.inf
    return SAME_ODDS < gap < math.inf and NOISE_MULTIPLE * odds_gap(twin, cases) < gap


def _drops_alpha(subject: Runner, matters: bool) -> bool:
    """Beneath the transparent half of our picture lies the rest of the drawing."""
    transparent, on_white = pictures.disguises()[-1]
    if "rgb" in subject.shows:
        got, opaque = (subject.show("rgb", probes.about(file)[0])[0] for file in (transparent, pictures.plain()))
        white = subject.show("rgb", probes.about(on_white)[0])[0]
        return got.ok and opaque.ok and white.ok and got.digest == opaque.digest != white.digest
    opaque_replies, replies, white_replies = (ask(subject, file) for file in (pictures.plain(), transparent, on_white))
    if any(answer.error for answer in opaque_replies + replies + white_replies):
        return False
    if all(answer.top for answer in replies):
        return FAULT_MULTIPLE * gap_between(replies, opaque_replies) < gap_between(replies, white_replies)
    return matters and _texts(subject, pictures.plain()) == _texts(subject, transparent) != _texts(subject, on_white)


def _texts(subject: Runner, file: ImageFile) -> list[str | None]:
    """Short replies often open alike, whatever the picture."""
    answers = (subject.answer(case, probes.ESSAY_TOKENS) for case in probes.about(file))
    return [answer.text if answer else None for answer in answers]


def _is_transparent(file: ImageFile) -> bool:
    with suppress(Exception):  # A file that cannot be read is reported when it is decoded.
        return Image.open(io.BytesIO(file.data)).has_transparency_data
    return False


@contextmanager
def _dropping_alpha(model: Model) -> Iterator[Model]:
    def decode(file: ImageFile) -> Image.Image:
        on_white = model.pipeline.image(file)  # It keeps to the limits on a picture's size.
        if not _is_transparent(file):
            return on_white
        return ImageOps.exif_transpose(Image.open(io.BytesIO(file.data))).convert("RGB")

    yield replace(model, pipeline=replace(model.pipeline, image=decode))


def _pixel_gap(subject: Runner, cases: Sequence[Case]) -> float:
    gaps = []
    for case in cases:
        shown = shown_before(subject, case, ("rgb", "pixel_values"), {})
        got = shown.pop("pixel_values", [])
        pairs = zip(Flow(case, subject.reference.side, shown)["pixel_values"], got, strict=False)
        for own, other in pairs:
            alike = own.ok and other.ok and own["values"].shape == other["values"].shape
            gaps.append(float(pixel_gaps(own["values"], other["values"]).max()) if alike else math.inf)
    return max(gaps, default=math.inf)


def _resizing_with_torchvision(reference: Reference, required: bool) -> Reference:
    @contextmanager
    def condition(model: Model) -> Iterator[Model]:
        from llava_trt.backends.hf.resizers import with_torchvision

        if (pipeline := with_torchvision(model.pipeline)) is None and required:
            raise UserError("transformers has no choice of resizer for this model here. Leave --resizer out.")
        yield replace(model, pipeline=pipeline or model.pipeline)

    return replace(reference, side=reference.side.under("with torchvision's resize", condition))
