"""Builds an engine folder from a checkpoint, unless it is already there."""

import logging
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from llava_trt.backends.base import BuildSettings, get_backend
from llava_trt.backends.onnx import backend as onnx_backend
from llava_trt.checkpoint.reader import Checkpoint, read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.checkpoint.weights import EMBEDDINGS, NEWLINE
from llava_trt.engine.assemble import TOKENIZER_FILE, assemble, write_newline
from llava_trt.engine.checksums import damaged_file, write_checksums
from llava_trt.engine.embeddings import write_embeddings
from llava_trt.engine.footprint import weight_bytes, writing_bytes
from llava_trt.engine.manifest import Manifest, SelfCheck, Source, is_edited, is_engine, read_manifest, write_manifest
from llava_trt.engine.plan import BuildPlan, choose_backend, plan_build
from llava_trt.engine.probe_file import PROBE_FILE
from llava_trt.engine.publish import check_destination, is_half_replaced, locked, staged
from llava_trt.errors import UserError, validated
from llava_trt.graphs.files import INTEGER_PARTS
from llava_trt.memory import NotEnoughMemoryError, require_memory
from llava_trt.options import BuildOptions, LoadOptions
from llava_trt.progress import progress
from llava_trt.storage import discard_partial, expanded, in_cache, real_folder, sweep

logger = logging.getLogger(__name__)


def build(model: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any) -> Path:
    """`llava_trt.build`, without calibration."""
    plan, folder = prepare_build(model, output, validated(BuildOptions, options, "option"))
    ensure_engine(plan, folder, mend=True)
    return folder


def prepare_build(
    model: str | os.PathLike[str], output: str | os.PathLike[str], options: BuildOptions
) -> tuple[BuildPlan, Path]:
    folder = real_folder(output)
    if is_engine(expanded(model)):
        raise UserError(f"{model} is already an engine. Build from a checkpoint folder or a hub id.")
    name = choose_backend(options)
    get_backend(name).check_build(options)
    check_destination(folder)
    return plan_build(locate(model, options=options), name, options), folder


def ensure_engine(plan: BuildPlan, folder: Path, mend: bool = False) -> Manifest:
    """With `mend`, an engine that failed its self-check, or whose files were changed, is built again."""
    discard_partial(folder)
    sweep(folder.parent)
    # Before the lock, which a read-only cache would refuse.
    settled = not is_half_replaced(folder) and _up_to_date(plan, folder, mend)
    if settled and not _check_is_due(plan, settled, folder, mend):
        return settled
    checkpoint = read_checkpoint(plan.source)
    settings = plan.settings(checkpoint.description)
    with locked(folder):
        if manifest := _up_to_date(plan, folder, mend):
            if _check_is_due(plan, manifest, folder, mend):
                manifest = _check_again(plan, checkpoint, manifest, folder)
            return manifest
        _require_disk_space(folder.parent, checkpoint, settings)
        require_memory(writing_bytes(checkpoint.weights), "This build", "Free some, or build on a larger machine.")
        logger.info("Building %s for %s in %s", plan.source.name, plan.backend, folder)
        with staged(folder) as staging:
            manifest = write_engine(plan, checkpoint, settings, staging)
            check = _self_check(plan, checkpoint, manifest, staging)
            write_checksums(staging, list(_file_sizes(staging)))
            manifest = manifest.model_copy(update={"self_check": check, "files": _file_sizes(staging)})
            write_manifest(staging, manifest)
    return manifest


def write_engine(plan: BuildPlan, checkpoint: Checkpoint, settings: BuildSettings, folder: Path) -> Manifest:
    """Everything but the self-check."""
    write = partial(onnx_backend.build, rounded=plan.rounded) if plan.rounded else get_backend(plan.backend).build
    details = write(checkpoint, settings, plan.options, folder)
    write_embeddings(folder, checkpoint.weights[EMBEDDINGS])
    if NEWLINE in checkpoint.weights:
        write_newline(folder, checkpoint.weights[NEWLINE])
    (folder / TOKENIZER_FILE).write_text(checkpoint.tokenizer.to_str(), encoding="utf-8")
    return Manifest(
        format_version=4 if INTEGER_PARTS in details else 1,
        calibration=plan.calibration,
        fingerprint=plan.fingerprint,
        source=Source.of(plan.source),
        settings=settings,
        description=checkpoint.description,
        environment=plan.environment,
        details=details,
        files=_file_sizes(folder),
        self_check=SelfCheck(status="not_run", summary="No probe was recorded."),
    )


def _check_is_due(plan: BuildPlan, manifest: Manifest, folder: Path, mend: bool) -> bool:
    """What stopped or failed a check, such as a lack of memory, may have passed. A load runs a pending one itself."""
    due = {
        "not_run": True,
        "failed": not getattr(plan.options, "allow_failed_check", False),
        "pending": mend and not get_backend(plan.backend).cannot_run(plan.options),
    }
    return due.get(manifest.self_check.status, False) and all(os.access(at, os.W_OK) for at in (folder, folder.parent))


def _check_again(plan: BuildPlan, checkpoint: Checkpoint, manifest: Manifest, folder: Path) -> Manifest:
    check = _self_check(plan, checkpoint, manifest, folder)
    probe = {} if check.status == "not_run" else {PROBE_FILE: (folder / PROBE_FILE).stat().st_size}
    manifest = manifest.model_copy(update={"self_check": check, "files": manifest.files | probe})
    write_manifest(folder, manifest)
    return manifest


def _self_check(plan: BuildPlan, checkpoint: Checkpoint, manifest: Manifest, folder: Path) -> SelfCheck:
    from llava_trt.engine.self_check import run_self_check

    check = manifest.self_check
    if check.status == "not_run":
        from llava_trt.engine.probe import record_probe

        threads = getattr(plan.options, "threads", None)
        with progress("Recording transformers' results for the self-check"):
            check = record_probe(checkpoint, manifest.settings, folder, threads, plan.rounded)
    if check.status == "not_run" or get_backend(plan.backend).cannot_run(plan.options):
        return check
    given = plan.options.model_dump(include={"trtllm_python", "threads", "device"})
    with suppress(NotEnoughMemoryError), progress("Running the self-check"):  # If so, it waits for the first load.
        pipeline, _ = assemble(folder, manifest, LoadOptions(**given))
        try:
            check = run_self_check(folder, pipeline)
        finally:
            pipeline.language.close()
    return check


def _up_to_date(plan: BuildPlan, folder: Path, mend: bool) -> Manifest | None:
    with suppress(UserError):  # A missing or damaged engine is built again.
        manifest = read_manifest(folder)
        failed = manifest.self_check.status == "failed"
        broken = (failed or is_edited(folder, manifest)) if mend else failed and damaged_file(folder, [*manifest.files])
        if manifest.fingerprint == plan.fingerprint and not broken:
            return manifest
    return None


def _file_sizes(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _require_disk_space(parent: Path, checkpoint: Checkpoint, settings: BuildSettings) -> None:
    needed, free = weight_bytes(checkpoint.weights, settings), shutil.disk_usage(parent).free
    if needed > free:
        move = "set LLAVA_TRT_CACHE to another folder" if in_cache(parent) else "choose another folder"
        raise UserError(
            f"This engine needs about {needed / 1e6:,.1f} MB in {parent}, and {free / 1e6:,.1f} MB is free. "
            f"Free some space, {move}, or quantise with --weights int8."
        )
