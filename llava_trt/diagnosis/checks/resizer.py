"""transformers resizes with Pillow or with torchvision. Both are its own, so the reference uses the subject's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from llava_trt.diagnosis.checks.dtype import SAME_ODDS, odds_gap
from llava_trt.diagnosis.checks.study import shown_before
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.recording.distances import pixel_gaps
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.sketch import PIXEL_TOLERANCE
from llava_trt.diagnosis.reference import pictures, probes
from llava_trt.diagnosis.subjects.pipeline import PipelineSubject
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.engine.model import Model
from llava_trt.numerics.floor import NOISE_MULTIPLE
from llava_trt.requests.cases import Case

ROWS = 3


def with_same_resizer(subject: Runner, cases: Sequence[Case], found: Measurements) -> Runner:
    reference = subject.reference
    if not reference.profile.reads_images:
        return subject
    found.environment["reference"] = {**found.environment["reference"], "resizing with": "Pillow"}
    if isinstance(subject.subject, PipelineSubject) and not subject.subject.has_callers_code:
        return subject
    if "requests" in subject.takes:
        cases = probes.about(pictures.plain())
    other = replace(reference, side=reference.side.under("with torchvision's resize", _with_torchvision))
    cases = [case for case in cases if case.conversation().images]
    cases = sorted(cases, key=lambda case: "pixel_values" not in subject.subject.shows_for(case))[:ROWS]
    twin = replace(subject, reference=other)
    if "pixel_values" in subject.shows:
        same = _pixel_gap(subject, cases) > PIXEL_TOLERANCE >= _pixel_gap(twin, cases)
    else:
        gives_odds = "requests" in subject.takes and not subject.shows.isdisjoint({"odds", "logits"})
        gap = odds_gap(subject, cases) if gives_odds else math.inf
        same = SAME_ODDS < gap < math.inf and NOISE_MULTIPLE * odds_gap(twin, cases) < gap
    if same:
        found.note("The engine resizes images as transformers does with torchvision, so the reference did too.")
        found.environment["reference"]["resizing with"] = "torchvision"
    return twin if same else subject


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


@contextmanager
def _with_torchvision(model: Model) -> Iterator[Model]:
    from llava_trt.backends.hf.resizers import with_torchvision

    yield replace(model, pipeline=with_torchvision(model.pipeline) or model.pipeline)
