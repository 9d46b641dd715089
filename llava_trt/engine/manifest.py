"""The record at the top of an engine folder."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from PIL.Image import Resampling

from llava_trt.backends.base import ENGINE_BACKENDS, BuildSettings
from llava_trt.checkpoint.description import ModelDescription
from llava_trt.checkpoint.source import CheckpointSource
from llava_trt.engine.checksums import damaged_file
from llava_trt.errors import UserError, first_line, validated
from llava_trt.graphs.weight_plan import WeightPlan
from llava_trt.options import CheckpointOptions, Frozen
from llava_trt.storage import write_text

MANIFEST_FILE = "llava-trt-engine.json"
# Version 2 has `calibration`, version 3 has its margin, and version 4 has quantised parts for our own kernels.
# An engine that has none of these is marked as version 1.
FORMAT_VERSION = 4
_MAX_SIZE = 2**31
_NOT_SIZES = ("placeholder_id", "resample")


class Measurement(Frozen):
    name: str
    value: float | None
    """None if the result was not finite, or the engine raised an error."""
    limit: float | None = None
    """None for a figure that is shown but not judged."""

    @property
    def passed(self) -> bool:
        return self.limit is None or (self.value is not None and self.value <= self.limit)


class SelfCheck(Frozen):
    status: Literal["passed", "failed", "pending", "not_run"]
    """pending: the probe waits for a machine that can run the engine. not_run: there is no probe."""
    summary: str
    measurements: tuple[Measurement, ...] = ()


class Source(Frozen):
    name: str
    """A hub id, or an absolute path."""
    revision: str | None = None
    identity: str
    options: CheckpointOptions = CheckpointOptions()
    """With these, `name` is read as it was for the build."""

    @classmethod
    def of(cls, source: CheckpointSource) -> "Source":
        return cls(name=source.name, revision=source.revision, identity=source.identity, options=source.options)


class HeldBack(Frozen):
    """A decoder against its original weights, on requests that its rounding did not see."""

    requests: int
    changed: int
    """The replies in which some token would differ."""
    kl: float
    """The mean over first tokens or over all tokens, whichever is larger."""
    kl_error: float
    groups: int | None = None
    """How many different pictures or questions the requests have. Version 2 lacks this and the next."""
    kl_bound: float | None = None
    """`kl`, with a margin for how few and how varied the groups are."""

    def is_within(self, budget: float | None) -> bool:
        return budget is None or (self.kl_bound is not None and self.kl_bound <= budget)


class Calibration(Frozen):
    plan: WeightPlan
    costs: dict[str, float]
    """By product, in proportion to the KL that it is expected to add."""
    source: str
    """A digest of the checkpoint and the requests."""
    own_text: bool
    max_kl: float | None
    held_back: HeldBack

    @property
    def within_budget(self) -> bool:
        return self.held_back.is_within(self.max_kl)


class Manifest(Frozen):
    format_version: int = 1
    fingerprint: str
    source: Source
    settings: BuildSettings
    description: ModelDescription
    environment: dict[str, str]
    details: dict[str, Any]
    files: dict[str, int]
    """The size of every other file, so that a truncated copy is caught before a runtime maps it."""
    self_check: SelfCheck
    calibration: Calibration | None = None


def is_engine(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST_FILE)  # noqa: PTH113  (Path.is_file raises on a name that is too long)


def listed_files(folder: Path) -> set[str]:
    """The files that belong to an engine, as far as its manifest can still tell."""
    try:
        return set(json.loads((folder / MANIFEST_FILE).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return set()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    unused = None if manifest.calibration else {"calibration"}
    write_text(folder / MANIFEST_FILE, manifest.model_dump_json(indent=1, exclude=unused))


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest, and check that the files it lists are whole.

    Other damage fails the self-check, which vouched for other bytes. The engine can then still be diagnosed.
    """
    path = folder / MANIFEST_FILE
    fix = "Copy the engine folder again, or rebuild it."
    try:
        content = json.loads(path.read_bytes())
        json.dumps(content, ensure_ascii=False, allow_nan=False).encode()  # Python reads more than JSON allows.
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. {fix}") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version. {fix}")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has engine format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade llava-trt."
        )
    try:
        manifest = validated(Manifest, content, "field")
    except UserError as error:
        raise UserError(f"{path} is damaged. {error} {fix}") from None
    if name := next(_impossible_fields(manifest), None):
        raise UserError(f"{path} is damaged. Its {name} has an impossible value. {fix}")
    for name, size in manifest.files.items():
        file = folder / name
        if not os.path.isfile(file):  # noqa: PTH113
            raise UserError(f"The engine file {file} is missing. {fix}")
        if file.stat().st_size != size:
            raise UserError(f"The engine file {file} has {file.stat().st_size} bytes, not {size}. {fix}")
    if name := damaged_file(folder, list(manifest.files)):
        summary = f"Its file {name} is damaged: it differs from what the build wrote. {fix}"
        return manifest.model_copy(update={"self_check": SelfCheck(status="failed", summary=summary)})
    return manifest


def is_edited(folder: Path, manifest: Manifest) -> bool:
    """Whether a file has changed since the manifest, which is written last. Its size may not show that."""
    written = (folder / MANIFEST_FILE).stat().st_mtime_ns
    return any((folder / name).stat().st_mtime_ns > written for name in manifest.files)


def _impossible_fields(manifest: Manifest) -> Iterator[str]:
    settings, description = manifest.settings, manifest.description
    yield from _impossible_sizes({"settings": settings.model_dump(), **description.model_dump(exclude={"generation"})})
    if settings.backend not in ENGINE_BACKENDS:
        yield "backend"
    if settings.max_seq_len > description.decoder.max_positions:
        yield "max_seq_len"
    if vision := description.vision:
        if vision.preprocessing.resample not in list(Resampling):
            yield "resample"
        if not vision.placeholder:
            yield "placeholder"
        if not (vision.tower.feature_layers and vision.rows_per_tile):
            yield "tower"


def _impossible_sizes(fields: dict[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _impossible_sizes(value)
        elif type(value) is int and name not in _NOT_SIZES and not 0 < value < _MAX_SIZE:
            yield name
