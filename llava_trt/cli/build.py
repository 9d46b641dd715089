"""`llava-trt build`: write an engine folder, and show its self-check."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from llava_trt.cli.flags import BuildFlags, JsonFlag
from llava_trt.cli.output import Status, note, say, say_json, say_table
from llava_trt.options import BuildOptions

if TYPE_CHECKING:
    from llava_trt.backends.base import BuildSettings
    from llava_trt.engine.manifest import Measurement, SelfCheck


def run(
    model: str,
    /,
    *,
    output: Annotated[Path, Parameter(name=("--output", "-o"))],
    as_json: JsonFlag = False,
    options: BuildFlags = BuildOptions(),  # noqa: B008  (frozen)
) -> Status:
    """Build an engine folder from a checkpoint, and check it against transformers.

    Parameters
    ----------
    model
        A hub id or a checkpoint folder.
    output
        The engine folder to write.
    """
    from llava_trt.engine.build import build
    from llava_trt.engine.manifest import read_manifest

    folder = build(model, output, **options.model_dump(exclude_unset=True))
    manifest = read_manifest(folder)
    check = manifest.self_check
    if as_json:
        say_json({"engine": str(folder), **manifest.settings.model_dump(), "self_check": check.model_dump()})
    else:
        say(f"Engine: {folder} ({manifest.settings.backend}, {sum(manifest.files.values()) / 1e6:,.0f} MB)")
        _show(check)
    if meaning := _meaning(check, manifest.settings):
        (note if as_json else say)(meaning)
    return Status.FAILED if check.status == "failed" else Status.DONE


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
