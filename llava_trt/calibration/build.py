"""Builds an engine, and calibrates it first if asked."""

import os
from pathlib import Path
from typing import Any

from llava_trt.calibration.options import CalibrationOptions
from llava_trt.engine import build as plain
from llava_trt.errors import UserError, validated
from llava_trt.options import BuildOptions, flag_for


def build(model: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any) -> Path:
    """Build an engine from a hub id or a checkpoint folder, and return its folder.

    The keywords are the flags of `llava-trt build`. An engine that fails its self-check is still written, so that it
    can be diagnosed, and `load` refuses it. If no engine is shown to be within `max_kl`, the nearest is written, with
    a warning.
    """
    own = {name: options.pop(name) for name in options.keys() & CalibrationOptions.model_fields.keys()}
    asked, chosen = validated(CalibrationOptions, own, "option"), validated(BuildOptions, options, "option")
    if asked.calibrate is None and (idle := asked.model_dump(exclude_defaults=True, exclude={"max_kl"})):
        name = next(iter(idle)).replace("tiling", "no_tiling")
        raise UserError(f"{flag_for(name)} applies to the requests of --calibrate. Give that too, or leave it out.")
    if asked.calibrate is None and asked.max_kl is None:
        return plain.build(model, output, **options)
    _refuse_what_cannot_be_calibrated(asked, chosen)
    from llava_trt.calibration.calibrate import calibrated
    from llava_trt.calibration.requests import choose_requests

    requests = choose_requests(asked)
    plan, folder = plain.prepare_build(model, output, chosen.model_copy(update={"backend": "onnx"}))
    with calibrated(plan, asked, requests) as planned:
        plain.ensure_engine(planned, folder, mend=True)
    return folder


def _refuse_what_cannot_be_calibrated(asked: CalibrationOptions, options: BuildOptions) -> None:
    flag = "--calibrate" if asked.calibrate else "--max-kl"
    if options.backend == "trtllm":
        raise UserError(
            f"The trtllm back end cannot take {flag}: it rounds weights itself, with one precision for all layers and "
            "no blocks, gains or rotation. Give it --weights alone, or use --backend onnx."
        )
    if options.backend not in (None, "onnx"):
        raise UserError(
            f"The {options.backend} back end does not quantise, so {flag} cannot apply. Use --backend onnx."
        )
    if options.weights in ("int16", "int8-per-channel"):
        raise UserError(
            f"{flag} rounds weights in blocks of 8 or 4 bits, not to {options.weights}. Use --weights int8."
        )
    if not (options.weights or asked.max_kl):
        raise UserError("--calibrate needs a size or a budget. Add --weights int8, --weights int4 or --max-kl.")
