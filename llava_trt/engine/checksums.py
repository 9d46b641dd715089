"""Tells whether an engine's files still hold what the build wrote, and seldom has to read them."""

import hashlib
from pathlib import Path
from typing import Literal

from llava_trt.checkpoint.folders import file_digest
from llava_trt.options import Frozen

CHECKSUMS_FILE = "checksums.json"


class _Written(Frozen):
    sha256: str
    stamp: tuple[int, int, int]


class _Checksums(Frozen):
    format_version: Literal[1] = 1
    files: dict[str, _Written]


def write_checksums(folder: Path, names: list[str]) -> None:
    files = {}
    for name in names:
        with (folder / name).open("rb") as content:
            files[name] = _Written(
                sha256=hashlib.file_digest(content, "sha256").hexdigest(), stamp=_stamp(folder / name)
            )
    (folder / CHECKSUMS_FILE).write_text(_Checksums(files=files).model_dump_json(indent=1), encoding="utf-8")


def damaged_file(folder: Path, names: list[str]) -> str | None:
    """The first of an engine's files that has changed. An engine built without checksums has none."""
    if CHECKSUMS_FILE not in names:
        return None
    try:
        files = _Checksums.model_validate_json((folder / CHECKSUMS_FILE).read_bytes()).files
    except ValueError:
        return CHECKSUMS_FILE
    for name in filter(files.__contains__, names):
        # The build's own file needs no reading. A copy is read once, since its digest is remembered.
        if _stamp(folder / name) != files[name].stamp and file_digest(folder / name) != files[name].sha256:
            return name
    return None


def is_intact(folder: Path) -> bool:
    """Whether every file that the folder's checksums list is there, unchanged."""
    try:
        listed = _Checksums.model_validate_json((folder / CHECKSUMS_FILE).read_bytes()).files
        return damaged_file(folder, [CHECKSUMS_FILE, *listed]) is None
    except (OSError, ValueError):
        return False


def _stamp(file: Path) -> tuple[int, int, int]:
    """Writing to a file or copying it changes this, even if its modification time is kept."""
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns
