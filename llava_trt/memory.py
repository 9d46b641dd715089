"""How much memory is left, so that a model that cannot fit is refused before the system kills the process."""

import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from llava_trt.errors import UserError

GIB = 2**30
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# By controller (cgroup v2 names none): the limit's file, the usage's file, and the page cache's keys in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


class NotEnoughMemoryError(UserError):
    """Raised before anything is allocated."""

    def __init__(self, shortage: str, fix: str) -> None:
        super().__init__(f"{shortage} {fix}")
        self.shortage = shortage


def available_memory() -> int:
    """The bytes that this process can still take, within its container's limit."""
    return max(min([psutil.virtual_memory().available, *_room_in_cgroups()]), 0)


def require_memory(needed: int, what: str, fix: str, available: int | None = None) -> None:
    """`available` stands in for the host's free memory, to ask about a GPU's."""
    available = available_memory() if available is None else available
    if needed > available:
        raise NotEnoughMemoryError(
            f"{what} needs about {needed / GIB:.1f} GiB of memory, and {available / GIB:.1f} GiB is free.", fix
        )


def return_freed_memory() -> None:
    """glibc keeps what is freed between allocations that live on, such as activations between a cache's layers."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _room_in_cgroups() -> Iterator[int]:
    try:
        memberships = [line.split(":", 2) for line in CGROUP_MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controller, path in memberships:
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_keys = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for name in (group, *group.parents):
            folder = CGROUP_ROOT / controller / name
            try:
                room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # No such group here, or its limit is "max".
                continue
            yield room + sum(int(stat.get(key, 0)) for key in cache_keys)
