"""`llava-trt build`: write an engine folder, and show its self-check."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from llava_trt.calibration.options import CalibrationOptions
from llava_trt.cli.flags import BuildFlags, JsonFlag
from llava_trt.cli.output import Status, note, say, say_json, say_table
from llava_trt.options import BuildOptions

if TYPE_CHECKING:
    from llava_trt.backends.base import BuildSettings
    from llava_trt.engine.manifest import Calibration, Measurement, SelfCheck

CalibrationFlags = Annotated[CalibrationOptions, Parameter(name="*", group=Group("Calibration"), show_default=False)]


def run(
    model: str,
    /,
    *,
    output: Annotated[Path, Parameter(name=("--output", "-o"))],
    as_json: JsonFlag = False,
    options: BuildFlags = BuildOptions(),  # noqa: B008  (frozen)
    calibration: CalibrationFlags = CalibrationOptions(),  # noqa: B008
) -> Status:
    """Build an engine folder from a checkpoint, and check it against transformers.

    Parameters
    ----------
    model
        A hub id or a checkpoint folder.
    output
        The engine folder to write.
    """
    from llava_trt.calibration.build import build
    from llava_trt.engine.manifest import read_manifest

    folder = build(
        model, output, **options.model_dump(exclude_unset=True), **calibration.model_dump(exclude_unset=True)
    )
    manifest = read_manifest(folder)
    check, calibrated = manifest.self_check, manifest.calibration
    if as_json:
        records = manifest.model_dump(include={"self_check", "calibration"})
        say_json({"engine": str(folder), **manifest.settings.model_dump(), **records})
    else:
        say(f"Engine: {folder} ({manifest.settings.backend}, {sum(manifest.files.values()) / 1e6:,.0f} MB)")
        _show(check)
    if calibrated:
        for line in _account(calibrated, manifest.settings, manifest.files["decoder.weights"]):
            (note if as_json else say)(line)
    elif meaning := _meaning(check, manifest.settings):
        (note if as_json else say)(meaning)
    return Status.FAILED if check.status == "failed" or (calibrated and not calibrated.within_budget) else Status.DONE


def _account(calibration: "Calibration", settings: "BuildSettings", nbytes: int) -> list[str]:
    held, narrow = calibration.held_back, sum(choice.bits == 4 for choice in calibration.plan.values())
    if calibration.own_text:
        evidence, unmeasured = f"{held.requests} texts of the model's own", "Your requests, and any with pictures,"
    else:
        evidence = f"{held.requests} requests ({held.groups} different pictures or questions)"
        unmeasured = "Requests of another kind"
    lines = [
        f"The decoder takes {nbytes / 1e6:,.0f} MB, with {narrow} of its {len(calibration.plan)} matrices at 4 bits.",
        f"The self-check's KL is on random words. On {evidence} that were held back, it is {held.kl:.2g}, "
        f"and {held.changed} of the replies change.",
    ]
    if calibration.max_kl:
        margin = f"With a margin for chance, the mean KL on more like them may be up to {held.kl_bound:.3g}"
        if calibration.within_budget:
            lines.append(f"{margin}, which is within --max-kl {calibration.max_kl:g}.")
        else:
            lines.append(
                f"{margin}, which is over --max-kl {calibration.max_kl:g}. Raise the budget, or do not quantise."
            )
    else:
        lines.append("That figure has no margin for chance. --max-kl leaves one.")
    lines.append(f"{unmeasured} were not measured, and may change more. `llava-trt diagnose --data` measures them.")
    if settings.vision_weights or settings.vision_dtype != "float32":
        lines.append("The KL is the decoder's alone. Rounding the vision tower adds to it.")
    return lines


def _show(check: "SelfCheck") -> None:
    say(f"Self-check {check.status.replace('_', ' ')}: {check.summary}")
    if check.measurements:
        say_table(("measurement", "value", "limit", "result"), map(_row, check.measurements))


def _meaning(check: "SelfCheck", settings: "BuildSettings") -> str | None:
    if check.status == "not_run":
        return "Run the same command to try the check again. The engine is kept."
    kinds = " and ".join(sorted(filter(None, {settings.weights, settings.vision_weights})))
    if check.status != "passed" or not kinds:
        return None
    return (
        f"Passing means that the engine computes its {kinds} weights correctly, not that it answers as the original "
        "model does. `llava-trt diagnose` compares it with the original, and reports what quantising changes as drift."
    )


def _row(measurement: "Measurement") -> tuple[str, ...]:
    value = "no result" if measurement.value is None else f"{measurement.value:.3g}"
    if measurement.limit is None:
        return measurement.name, value, "", "not judged"
    return measurement.name, value, f"{measurement.limit:.3g}", "ok" if measurement.passed else "FAILED"
