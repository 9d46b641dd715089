"""For a quantised engine of ours that drifts: the layers that cost most, and the build that meets a budget."""

import shlex
from collections import defaultdict
from itertools import pairwise

from llava_trt.diagnosis.asking.settings import DiagnoseOptions
from llava_trt.diagnosis.checks.layers import CURVE_TITLE
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.stages import LANGUAGE_STAGES
from llava_trt.diagnosis.wording import listed, share
from llava_trt.engine.manifest import Manifest
from llava_trt.options import flag_for

SHOWN = 3
USUAL_BUDGET = 0.05


def advise_calibration(study: Study, data: str, options: DiagnoseOptions) -> None:
    found = study.found
    manifest = study.pipeline.manifest if "pipeline" in study.subject.shows else None
    if not (manifest and manifest.settings.weights and manifest.settings.backend == "onnx"):
        return
    drifts = any(check.stage in LANGUAGE_STAGES and check.unsettled for check in found.checks)
    if not drifts or "language" not in found.advice:
        return
    if evidence := _costliest(study, manifest):
        found.add("language", "costliest layers", evidence, error=1, decisive=False)
    words = ["llava-trt", "build", manifest.source.name, "-o", "calibrated"]
    flags = manifest.source.options.model_dump() | options.model_dump(include={"encoding", "prompt_style"})
    met = manifest.calibration and manifest.calibration.held_back.kl
    flags |= {"calibrate": data or None, "max_kl": options.allow_kl or f"{min(USUAL_BUDGET, (met or 1) / 2):.2g}"}
    words += [word for name, value in flags.items() if value for word in (flag_for(name), str(value))]
    words += ["--no-tiling"] * bool(data and not study.pipeline.tiling)
    found.advice["language"] += f" For the smallest engine within a budget, run: {shlex.join(words)}"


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
