"""For a quantised engine of ours that drifts: the layers that cost most, and the build that meets a budget."""

import shlex
from collections import defaultdict
from itertools import pairwise
from typing import Any

from llava_trt.diagnosis.checks.layers import CURVE_TITLE
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.options import DiagnoseOptions
from llava_trt.diagnosis.stages import LANGUAGE_STAGES
from llava_trt.engine.manifest import Manifest
from llava_trt.options import flag_for
from llava_trt.requests.groups import FEWEST_FOR_A_BUDGET, grouped
from llava_trt.requests.reading import Data
from llava_trt.wording import listed, share

SHOWN = 3
USUAL_BUDGET = 0.05
_ABOUT_THE_DATA = {"encoding", "answers_from", "prompt_style", "allow_image_host"}


def explain_quantising(study: Study, data: Data, options: DiagnoseOptions) -> bool:
    """Return whether quantising is known to be all that is wrong with the language model."""
    found = study.found
    manifest = study.pipeline.manifest if "pipeline" in study.subject.shows else None
    if not (manifest and manifest.settings.weights and manifest.settings.backend == "onnx"):
        return False
    drifts = any(check.stage in LANGUAGE_STAGES and check.unsettled for check in found.checks)
    own = study.pipeline.source.identity == study.reference.source.identity and not study.pipeline.has_callers_code
    if not (drifts and own and manifest.self_check.status == "passed"):
        return False
    bits = {"int4": "4 and 8", "int16": "13"}.get(manifest.settings.weights, "8")
    found.reasons["language"] = f"Its weights were quantised to {bits} bits."
    if evidence := _costliest(study, manifest):
        found.add("language", "costliest layers", evidence, error=1, decisive=False)
    if (budget := gate(found)) and budget.passed:
        found.advice["language"] = "Nothing, since the engine is within its budget."
    elif manifest.settings.weights == "int16":
        found.advice["language"] = "Build it without quantising, or accept a difference this small with --allow-kl."
    else:
        finer = f" or with --weights {'int16' if manifest.settings.weights == 'int8' else 'int8'}"
        source, hint = data.name, ""
        if source and len(grouped(list(study.answers), data.questions, by_image=True)) < FEWEST_FOR_A_BUDGET:
            source, hint = (
                "FILE",
                f", if FILE is like your data, with at least {FEWEST_FOR_A_BUDGET} different requests",
            )
        found.advice["language"] = (
            f"Build it without quantising{finer}, or calibrate it. This gives the smallest engine whose odds stay "
            f"within --max-kl of the original's{hint}: {_command(study, manifest, source, options)}"
        )
    return True


def _command(study: Study, manifest: Manifest, data: str, options: DiagnoseOptions) -> str:
    measured = [pairing.kl for pairing in study.found.injection if pairing.language == "engine" and pairing.kl]
    budget = options.allow_kl or min([USUAL_BUDGET, *(kl / 2 for kl in measured)])
    if manifest.calibration and manifest.calibration.held_back.kl:  # Or the same engine could come again.
        budget = min(budget, manifest.calibration.held_back.kl / 2)
    flags: dict[str, Any] = manifest.source.options.model_dump()
    flags |= manifest.settings.model_dump(exclude={"backend", "weights", "tp_size"})
    usual: dict[str, Any] = {"dtype": "float32", "vision_dtype": "float32", "max_batch_size": 8}
    usual["max_seq_len"] = min(manifest.description.decoder.max_positions, manifest.description.default_max_seq_len)
    flags |= {"max_kl": f"{budget:.2g}", "calibrate": data or None} | options.model_dump(include=_ABOUT_THE_DATA)
    words = ["llava-trt", "build", manifest.source.name, "-o", "calibrated"]
    for name, given in flags.items():
        values = given if isinstance(given, tuple) else [given] * (given not in (None, usual.get(name)))
        words += [word for value in values for word in (flag_for(name), str(value))]
    return shlex.join(words + ["--no-tiling"] * bool(data and not study.pipeline.tiling))


def _costliest(study: Study, manifest: Manifest) -> str | None:
    if manifest.calibration:
        costs = defaultdict[str, float](float)
        for product, cost in manifest.calibration.costs.items():
            costs[f"layer {product.split('.')[2]}" if "layers" in product else "the head"] += cost
        worst = sorted(costs, key=costs.__getitem__, reverse=True)[:SHOWN]
        parts = [f"{name} ({share(costs[name] / sum(costs.values()))})" for name in worst]
        return f"Calibration expects the largest shares of the KL from {listed(parts)}."
    curve = next((curve for curve in study.found.curves if curve.title == CURVE_TITLE.format("decoder")), None)
    if curve is None:
        return None
    growth = {layer: after - before for (_, before), (layer, after) in pairwise([(0, 0.0), *curve.series["engine"]])}
    worst = [f"layer {layer:g}" for layer in sorted(growth, key=growth.__getitem__, reverse=True) if growth[layer] > 0]
    return f"On one prompt, the error grows most in {listed(worst[:SHOWN])}." if worst else None
