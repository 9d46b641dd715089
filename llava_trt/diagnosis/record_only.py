"""Recording the reference's traces without any engine, for a diagnosis on another machine."""

import os
from dataclasses import dataclass
from typing import Any, get_args

from llava_trt.diagnosis.arguments import Arguments
from llava_trt.diagnosis.checks import layers, tensors
from llava_trt.diagnosis.checks.examine import record_reference
from llava_trt.diagnosis.checks.picture_settings import with_resizer
from llava_trt.diagnosis.checks.weights import reference_fingerprints
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.diagnosis.opening import Opener
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.diagnosis.reference.baseline import Baseline, probe_answers
from llava_trt.diagnosis.reference.checkpoint import SHARED_OPTIONS
from llava_trt.diagnosis.subjects.overlap import overlap
from llava_trt.diagnosis.subjects.protocol import SHOWABLE
from llava_trt.engine.manifest import Source, is_engine, read_manifest
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.options import DType, LoadOptions
from llava_trt.storage import expanded

_HONOURED = SHARED_OPTIONS | set(Precision.model_fields) | {"max_seq_len"}


@dataclass(frozen=True)
class Plan:
    """What is known of the engine to come."""

    source: Source | None
    precisions: list[Precision]
    max_seq_len: int | None


def _plan(model: Model | str | os.PathLike[str], options: LoadOptions) -> Plan:
    """An engine folder's manifest says what to record. Otherwise the flags do, and with no --dtype all are covered."""
    if isinstance(model, Model):
        raise UserError("record_only runs no engine. Give the name of a checkpoint or an engine folder.")
    if idle := sorted(set(options.model_dump(exclude_defaults=True)) - _HONOURED):
        raise UserError(f"--record-only runs no engine, so --{idle[0].replace('_', '-')} cannot apply. Leave it out.")
    source, known = None, options.model_dump(exclude_none=True)
    if is_engine(folder := expanded(model)):
        manifest = read_manifest(folder)
        source, known = manifest.source, manifest.settings.model_dump() | known
    precisions = [
        Precision(dtype=dtype, vision_dtype=vision_dtype, embeds_dtype=known.get("embeds_dtype", dtype))
        for dtype in ([known["dtype"]] if "dtype" in known else get_args(DType))
        # With --dtype alone, our engines keep the tower in float32, and any other is taken to run it in that dtype.
        for vision_dtype in dict.fromkeys([known.get("vision_dtype", "float32"), known.get("vision_dtype", dtype)])
    ]
    return Plan(source, precisions, known.get("max_seq_len"))


def record_only(opener: Opener, arguments: Arguments) -> dict[str, Any]:
    plan, options = _plan(arguments.model, arguments.loading), arguments.settings
    reference = with_resizer(opener.reference(plan.source), options.resizer)
    limit = plan.max_seq_len or reference.profile.facts.default_max_seq_len
    baseline = Baseline(reference, opener.cases(reference), options, limit)
    visible = SHOWABLE - overlap(reference.profile).unshown
    for precision in plan.precisions:
        flows, floors, _ = record_reference(baseline, precision.against(reference.profile), options.sweep, visible)
        # The rest is needed only for an engine that drifts.
        for point in visible.intersection(tensors.POINTS):
            floors.of_span(point, visible)
        if reference.profile.reads_images:
            floors.of_probes(probes.about(pictures.plain()))
        if "tower_layers" in visible:
            layers.record_tower(baseline, floors, flows)
        if "image_embeds" in visible:
            floors.of_span("image_embeds", visible - {"tower_output"})
    for case in [*baseline.cases, *probe_answers(reference.side, probes.standard(reference.profile.reads_images))]:
        reference.prompt_of(case)
    reference_fingerprints(reference)
    # A diagnosis can do without traces that it could not keep. Here they are the whole result.
    if (traces := reference.side.traces) and traces.write_error:
        raise traces.write_error
    return {
        "traces": str(options.traces),
        "reference": reference.source.name,
        "reference_dtype": reference.dtype,
        "rows": len(baseline.cases),
        "controls": len(baseline.controls),
        "floors": [precision.name for precision in plan.precisions],
    }
