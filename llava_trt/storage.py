"""Where files are cached, and how they are written so that a crash never leaves half of one."""

import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import platformdirs
from filelock import FileLock

from llava_trt.errors import UserError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# Locks may not hold across machines that share a folder, so another's work must also be this old to count as left.
_ABANDONED_SECONDS = 24 * 3600
_PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Where it names no user, it stays, as in a shell."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises)


def real_folder(path: str | os.PathLike[str]) -> Path:
    """A model's folder as an absolute path without links, in a form that runtimes and manifests can hold."""
    real = os.path.realpath(expanded(path))
    try:
        real.encode()
    except UnicodeEncodeError:
        raise UserError(f"The path {real} is not valid UTF-8. Rename the folder, or use another.") from None
    return Path(real)


def cache_dir() -> Path:
    return expanded(os.environ.get("LLAVA_TRT_CACHE") or platformdirs.user_cache_path("llava-trt"))


def in_cache(path: str | os.PathLike[str]) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(cache_dir()))


def explain(error: OSError) -> str:
    """One line with the cause, the place and the fix."""
    path = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | os.PathLike) else None
    if error.errno in DISK_FULL:
        fix = "Free some space"
    elif error.errno == errno.EFBIG:
        fix = "Raise the limit on a file's size (ulimit -f)"
    else:
        fix = "Check the path and its permissions"
    if path and in_cache(path):
        fix += ", or set LLAVA_TRT_CACHE to another folder"
    return f"{error.strerror or error}{f': {path}' if path else ''}. {fix}. Then run the command again."


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A write that finds no room names no file, which would leave the user to guess the disk."""
    try:
        yield
    except OSError as error:
        if error.errno in (*DISK_FULL, errno.EFBIG) and not error.filename:
            error.filename = os.fspath(path)
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has finished. A link is written through."""
    path = Path(os.path.realpath(path))
    _sweep_once(path.parent, int(time.time() // _ABANDONED_SECONDS))
    scratch = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def partial_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder beside `folder`, which is deleted unless the block renames it. Hold `lock_file(folder)`."""
    staging = beside(folder, "partial")
    shutil.rmtree(staging, ignore_errors=True)
    sweep(folder.parent)
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def discard_partial(folder: Path) -> None:
    """Delete what a killed process was writing for this folder. A live one holds the lock."""
    if os.path.lexists(staging := beside(folder, "partial")):
        with suppress(OSError), FileLock(lock_file(folder), blocking=False):  # Its time-out is an OSError.
            shutil.rmtree(staging)


def sweep(parent: Path) -> None:
    """Delete what killed processes left here a day ago or more, whatever it was to become."""
    for left in parent.glob(".?*.partial"):
        with suppress(OSError, ValueError):
            if time.time() - left.lstat().st_mtime < _ABANDONED_SECONDS:
                continue
            if lock_file(folder := left.with_name(left.stem[1:])).exists():
                discard_partial(folder)
            elif _PARTIAL_NAME.fullmatch(left.name):
                shutil.rmtree(left, ignore_errors=True)
                left.unlink(missing_ok=True)


@lru_cache
def _sweep_once(parent: Path, day: int) -> None:
    """A folder may get thousands of files, and listing it for each would be slow."""
    sweep(parent)


def lock_file(folder: Path) -> Path:
    return beside(folder, "lock")


def beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")
