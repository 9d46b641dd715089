"""Weight fingerprints, by names that do not depend on the checkpoint's format."""

from typing import Any

import ml_dtypes
import numpy as np

from llava_trt.checkpoint.reader import Checkpoint, read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.checkpoint.weights import EMBEDDINGS, HEAD
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.recording.sides import Unavailable, step, torch_model
from llava_trt.diagnosis.recording.sketch import sketch, sketch_error
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.stages import Stage
from llava_trt.engine.manifest import Source
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.progress import progress
from llava_trt.wording import amount, count, listed

WEIGHT_STAGES: dict[str, Stage] = {
    "tower.": "vision",
    "projector.": "projector",
    "encoder.": "encoder",
    "decoder.": "language",
}
# A merge or a conversion in float32 rounds by less than this.
EQUAL = 1e-6
SHOWN = 3
_HALVES = (ml_dtypes.bfloat16, np.float16)

Fingerprints = dict[str, dict[str, Any]]


def fingerprints(checkpoint: Checkpoint) -> Fingerprints:
    """Added tokens and padding differ between formats, so the token tables count up to the tokenizer's own size."""
    tokens, result = checkpoint.tokenizer.get_vocab_size(with_added_tokens=False), {}
    with progress("Fingerprinting the weights", len(checkpoint.weights)) as advance:
        for name, values in checkpoint.weights.items():
            rounding = float(ml_dtypes.finfo(values.dtype).eps)
            kept = values[:tokens] if name in (EMBEDDINGS, HEAD) else values
            result[name] = {"sketch": sketch(kept), "rounding": rounding}
            advance(1)
    return result


@step("loaded_weights")
def loaded_fingerprints(model: Model) -> Fingerprints:
    """For a model with no description, under transformers' own names. A weight's values show how it was stored."""
    from llava_trt.backends.hf.anatomy import Anatomy
    from llava_trt.backends.hf.runtime import to_numpy

    result = {}
    for name, weight in Anatomy(torch_model(model)).named_weights().items():
        values = to_numpy(weight)
        with np.errstate(over="ignore"):
            dtype = next((kind for kind in _HALVES if np.array_equal(values.astype(kind), values)), np.float32)
        result[name] = {"sketch": sketch(values), "rounding": float(ml_dtypes.finfo(dtype).eps)}
    return result


def reference_fingerprints(reference: Reference) -> Fingerprints:
    side = reference.side
    if reference.profile.undescribed:
        return dict(side.sure(loaded_fingerprints).fields)
    return dict(
        (side.recall("weights", ()) or side.remember("weights", (), fingerprints(reference.checkpoint()))).fields
    )


@check("weights", "shows pipeline")
def weights(study: Study) -> None:
    engine = study.pipeline
    if engine.weights_hidden:
        study.found.skip(f"weight fingerprints of {engine.weights_hidden}")
    if engine.source.identity == study.reference.source.identity:
        study.found.add(None, "checkpoint", "Both sides come from the same checkpoint files.", error=0)
        return
    if engine.profile.undescribed and engine.profile.is_transformers:
        got = dict(engine.side.sure(loaded_fingerprints).fields)
    elif engine.profile.undescribed:  # Its language stage is the caller's.
        return
    elif checkpoint := _source_checkpoint(engine.source):
        got = fingerprints(checkpoint)
    else:
        study.found.skip(f"weight fingerprints, as {engine.source.name} is gone or has changed since the build")
        return
    try:
        expected = reference_fingerprints(study.reference)
    except Unavailable:
        study.found.skip("weight fingerprints, which the traces lack")
        return
    for prefix, stage in WEIGHT_STAGES.items():
        # A tensor that only one side has follows from a config key, which is reported as such.
        names = [name for name in expected if name.startswith(prefix) and name in got]
        if names:
            _compare(study, stage, names, expected, got)


def _compare(study: Study, stage: Stage, names: list[str], expected: Fingerprints, got: Fingerprints) -> None:
    errors = {name: sketch_error(expected[name]["sketch"], got[name]["sketch"]) for name in names}
    unequal = [name for name in names if errors[name] > EQUAL]
    differing = [name for name in unequal if errors[name] > 2 * max(expected[name]["rounding"], got[name]["rounding"])]
    total = count(len(names), "weight tensor")
    if differing:
        worst = sorted(differing, key=lambda name: -errors[name])
        shown = listed([f"{name} (by about {amount(errors[name])})" for name in worst], SHOWN)
        evidence = f"The checkpoints differ in {len(differing)} of {total}: {shown}."
        if HEAD in differing and got[HEAD]["sketch"] == got[EMBEDDINGS]["sketch"]:
            evidence += " The engine's head is a copy of its embedding table."
        fix = "Convert or merge the checkpoint again, and look at how those tensors are named, tied and transposed."
        study.found.add(stage, "weights", evidence, error=len(differing), fix=fix)
    elif unequal:
        evidence = f"{len(unequal)} of {total} differ, by no more than 16-bit rounding."
        study.found.add(stage, "weights", evidence, error=len(unequal), decisive=False)
    else:
        study.found.add(stage, "weights", f"All {total} are equal.", error=0, decisive=False)


def _source_checkpoint(source: Source) -> Checkpoint | None:
    try:
        found = locate(source.name, source.revision, source.options)
    except UserError:
        return None
    return read_checkpoint(found) if found.identity == source.identity else None
