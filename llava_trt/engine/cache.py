"""What is in the user's cache. Everything there can be made again."""

import os
import shutil
import socket
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from filelock import FileLock

from llava_trt.engine.plan import fingerprint
from llava_trt.engine.publish import is_locked
from llava_trt.errors import UserError
from llava_trt.storage import cache_dir, lock_file

# The cache may be pointed at a folder that holds other things too, so nothing outside these is ever touched.
_LISTED_BY_ENTRY = ("engines", "calibrations", "traces", "data", "scratch")
_LISTED_WHOLE = ("checks", "digests", "tensorrt-timings")


@dataclass(frozen=True)
class Entry:
    name: str
    """Its path within the cache."""
    nbytes: int
    last_used: datetime

    def remove(self) -> bool:
        """Delete it, unless a build or a diagnosis is writing it."""
        path = cache_dir() / self.name
        if is_locked(path):
            return False
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:  # rmtree names a file without its folder.
            raise UserError(f"Cannot delete {path} ({error.strerror}). Make the cache writable.") from None
        return True


def mark_used(path: Path) -> None:
    with suppress(OSError):  # A read-only cache is never pruned.
        os.utime(path)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache if possible, since the system's temporary folder may be held in memory.

    It is locked while in use. That keeps `cache prune` away, and tells it from one that a killed process left.
    """
    # Locks may not hold across machines that share a cache, so each clears up only after itself.
    parent, machine = cache_dir() / "scratch", fingerprint(socket.gethostname())[:8]
    with suppress(OSError):
        for left in parent.glob(f"{machine}-*"):
            if not is_locked(left):
                _remove_scratch(left)
    folder = parent / f"{machine}-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_scratch, folder)
            stack.enter_context(FileLock(lock_file(folder)))
            folder.mkdir()
        except OSError:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield folder


def _remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        lock_file(folder).unlink()


def entries() -> list[Entry]:
    """The most recently used first."""
    root = cache_dir()
    paths = [path for kind in _LISTED_BY_ENTRY for path in (root / kind).glob("*") if path.suffix != ".lock"]
    found = []
    for path in [*paths, *(root / kind for kind in _LISTED_WHOLE)]:
        with suppress(FileNotFoundError):  # Never made, or a build renamed it just now.
            statuses = [part.lstat() for part in (path, *(() if path.is_symlink() else path.rglob("*")))]
            nbytes = sum(status.st_size for status in statuses if not stat.S_ISDIR(status.st_mode))
            last_used = datetime.fromtimestamp(max(status.st_mtime for status in statuses)).astimezone()
            found.append(Entry(path.relative_to(root).as_posix(), nbytes, last_used))
    return sorted(found, key=lambda entry: entry.last_used, reverse=True)
