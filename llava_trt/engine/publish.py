"""Puts an engine folder in place whole or not at all, with one builder at a time."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from llava_trt.engine.manifest import MANIFEST_FILE, is_engine, listed_files
from llava_trt.errors import UserError
from llava_trt.storage import beside, lock_file, partial_folder, writing

logger = logging.getLogger(__name__)


def check_destination(folder: Path) -> None:
    if not os.path.lexists(folder):
        return
    if not folder.is_dir() or (any(folder.iterdir()) and not is_engine(folder)):
        raise UserError(f"{folder} exists and is not an engine. Give -o a new or empty folder.")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise UserError(
            f"A build replaces its folder in one step, which it cannot do to {folder}, a mount point or the current "
            "folder. Give -o a folder inside it."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file(folder))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another build of %s", folder)
        lock.acquire()
    try:
        _finish_replacing(folder)
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Whether some process holds the lock of this folder, or of the one that this is a staging folder for."""
    folder = path.with_name(path.stem[1:]) if path.name.startswith(".") and path.suffix else path
    if not (lock := lock_file(folder)).exists():
        return False
    try:
        with FileLock(lock, blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes `folder`'s place if the block finishes. Hold the lock."""
    if folder.exists() and not os.access(folder, os.W_OK):
        raise UserError(f"{folder} is read-only, so it cannot be rebuilt. Make it writable, or use another folder.")
    try:
        with partial_folder(folder) as staging:
            with writing(folder):
                yield staging
                _flush(staging)
            if folder.exists():
                shutil.copymode(folder, staging)
                folder.rename(beside(folder, "replaced"))
            staging.rename(folder)
    finally:
        _finish_replacing(folder)


def is_half_replaced(folder: Path) -> bool:
    """Whether a killed build left the old folder aside, with any files of the user's. `locked` mends that."""
    return os.path.lexists(beside(folder, "replaced"))


def _finish_replacing(folder: Path) -> None:
    """Put the old engine back if no new one came. Otherwise delete it, but keep the files that a user added to it."""
    old = beside(folder, "replaced")
    if not old.exists():
        return
    if not folder.exists():
        old.rename(folder)
        return
    # A damaged manifest lists nothing, and the new engine's files are then the best guess.
    ours = listed_files(old) or listed_files(folder)
    for file in [path for path in old.rglob("*") if path.is_symlink() or not path.is_dir()]:
        name = file.relative_to(old)
        if name.as_posix() in ours:
            file.unlink()
        elif name.as_posix() != MANIFEST_FILE:  # It goes last, so that this can be broken off and run again.
            file.rename(_free_place(folder, name))
    shutil.rmtree(old)


def _free_place(folder: Path, name: Path) -> Path:
    """`folder / name`, with its parents made. A part that the new engine has taken gets ".kept" added."""
    place = folder
    for depth, part in enumerate(name.parts, 1):
        place.mkdir(exist_ok=True)
        place /= part
        while os.path.lexists(place) and (depth == len(name.parts) or not place.is_dir()):
            place = place.with_name(f"{place.name}.kept")
    return place


def _flush(folder: Path) -> None:
    """Without this, a power cut could leave a published engine whose files have the right sizes and hold zeros."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
