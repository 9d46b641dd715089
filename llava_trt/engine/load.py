"""Turns a hub id, a checkpoint folder or an engine folder into a model."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llava_trt.backends.base import BuildSettings, get_backend
from llava_trt.checkpoint.source import absolute, locate
from llava_trt.engine.assemble import assemble
from llava_trt.engine.build import ensure_engine
from llava_trt.engine.cache import mark_used
from llava_trt.engine.manifest import Manifest, SelfCheck, Source, is_engine, read_manifest
from llava_trt.engine.model import Model
from llava_trt.engine.own_vision import load_with_vision_engine
from llava_trt.engine.plan import choose_backend, fingerprint, plan_build
from llava_trt.engine.reference import load_on_hf
from llava_trt.errors import UserError, validated
from llava_trt.language.generation_config import sampling_from_config
from llava_trt.options import BackendName, LoadOptions, flag_for
from llava_trt.pipeline import Pipeline
from llava_trt.progress import progress
from llava_trt.storage import cache_dir, expanded, in_cache, real_folder, write_text

logger = logging.getLogger(__name__)


def load(model: str | os.PathLike[str], **options: Any) -> Model:
    """Load a hub id, a checkpoint folder or an engine folder. A checkpoint is built into the cache on first use.

    The keywords are the model options of `llava-trt generate`, such as `backend="hf"` or `tiling=False`.
    """
    chosen, name = validated(LoadOptions, options, "option"), os.fspath(model)
    if "://" in name:
        raise UserError(
            "Only `eval` and `diagnose` take a URL. Give a hub id, a checkpoint folder or an engine folder."
        )
    return load_with_vision_engine(name, chosen, _load) if chosen.vision_engine else _load(name, chosen)


def _load(name: str, chosen: LoadOptions) -> Model:
    if is_engine(folder := expanded(name)):
        manifest = read_manifest(folder)
        _refuse_other_settings(name, manifest, chosen)
        _require_runnable(manifest.settings.backend, chosen)
        return _load_engine(name, real_folder(folder), manifest, chosen)
    if chosen.backend == "hf":
        return load_on_hf(name, chosen)
    backend = choose_backend(chosen)
    _require_runnable(backend, chosen)
    get_backend(backend).check_build(chosen)
    plan = plan_build(locate(name, options=chosen), backend, chosen)
    label = re.sub(r"[^\w.]+", "-", Path(plan.source.name).name)[:48]
    folder = real_folder(cache_dir()) / "engines" / f"{label}-{backend}-{plan.fingerprint}"
    try:
        manifest = ensure_engine(plan, folder)
    except OSError as error:
        if not (error.filename and in_cache(error.filename)):
            raise
        raise UserError(
            f"Cannot build into the cache at {cache_dir()} ({error.strerror}). "
            "Set LLAVA_TRT_CACHE to a writable folder with room."
        ) from None
    mark_used(folder)
    # The checkpoint may have moved since an identical one was built.
    return _load_engine(name, folder, manifest.model_copy(update={"source": Source.of(plan.source)}), chosen)


def _load_engine(name: str, folder: Path, manifest: Manifest, options: LoadOptions) -> Model:
    _refuse_failed(name, manifest.self_check, options)
    pipeline, tokenizer = assemble(folder, manifest, options)
    try:
        if manifest.self_check.status == "pending":
            manifest = manifest.model_copy(update={"self_check": _first_check(folder, manifest, pipeline, options)})
            _refuse_failed(name, manifest.self_check, options)
    except BaseException:
        pipeline.language.close()
        raise
    if manifest.self_check.status != "passed":
        outcome = "failed its self-check" if manifest.self_check.status == "failed" else "has not been self-checked"
        logger.warning("This engine %s. %s", outcome, manifest.self_check.summary)
    for notice in sampling_from_config(manifest.description.generation)[1]:
        logger.warning("%s", notice)
    description, settings = manifest.description, manifest.settings
    return Model(name, pipeline, description, tokenizer, settings, options, manifest.fingerprint, folder, manifest)


def _first_check(folder: Path, manifest: Manifest, pipeline: Pipeline, options: LoadOptions) -> SelfCheck:
    """Check an engine that could not run where it was built. The result is cached, as the folder may be read-only."""
    from llava_trt.engine.self_check import run_self_check

    machine = get_backend(manifest.settings.backend).environment(options)
    files = [(name, (folder / name).stat().st_ctime_ns) for name in manifest.files]
    record = (
        cache_dir() / "checks" / f"{fingerprint(manifest.fingerprint, folder, files, machine, options.device)}.json"
    )
    with suppress(OSError, ValueError):
        return SelfCheck.model_validate_json(record.read_bytes())
    with progress("Running the self-check"):
        check = run_self_check(folder, replace(pipeline, embeds_dtype=manifest.settings.dtype))
    if check.status == "passed":  # A failure may be the machine's, so it is measured again.
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            write_text(record, check.model_dump_json())
    return check


def _refuse_failed(name: str, check: SelfCheck, options: LoadOptions) -> None:
    if check.status == "failed" and not options.allow_failed_check:
        raise UserError(
            f"The engine for {name} failed its self-check. {check.summary} "
            "Run `llava-trt diagnose` on it, or pass --allow-failed-check."
        )


def _require_runnable(backend: BackendName, options: LoadOptions) -> None:
    if reason := get_backend(backend).cannot_run(options):
        raise UserError(f"The {backend} back end cannot run here. {reason}")


def _refuse_other_settings(name: str, manifest: Manifest, options: LoadOptions) -> None:
    settings = manifest.settings.model_dump() | manifest.source.options.model_dump()
    given = options.model_dump(include=set(BuildSettings.model_fields)) | absolute(options).model_dump()
    for key, wanted in given.items():
        if wanted is not None and (built := settings[key]) != wanted:
            flag = flag_for(key)
            was = f"without {flag}" if built is None else f"with {flag} {built}"
            raise UserError(
                f"{name} was built {was}, so it cannot run with {flag} {wanted}. "
                f"Leave the flag out, or give the checkpoint ({manifest.source.name}) in place of the engine."
            )
