"""How much disk and host memory this process can still take."""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gears_engine.core.errors import InputError

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def shown_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{math.ceil(size / 1e6)} MB"


def free_disk_bytes(folder: Path) -> float:
    """On the file system that holds `folder`, or will once it is made."""
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    usage = shutil.disk_usage(existing)
    return usage.free if usage.total else math.inf  # Some network mounts report no size.


def free_memory_bytes(with_swap: bool = True) -> float:
    """Before the kernel would end this process, within the limits of a container or a batch job."""
    import psutil

    memory = psutil.virtual_memory().available
    swap = psutil.swap_memory().free if with_swap else 0
    both = math.inf
    for group in _control_groups():
        # Usage includes cached files, which the kernel drops when it must.
        cached = _cached_file_bytes(group)
        memory = min(memory, _room(group, "memory.max", "memory.current") + cached)
        swap = min(swap, _room(group, "memory.swap.max", "memory.swap.current"))
        # Version 1 of control groups has other names, and limits swap only together with memory.
        memory = min(memory, _room(group, "memory.limit_in_bytes", "memory.usage_in_bytes") + cached)
        both = min(both, _room(group, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes") + cached)
    return max(0, min(memory + swap, both))


def require_memory(needs: Mapping[str, float], advice: str) -> str:
    """Refuse `needs`, bytes by what takes them, if they do not fit in host memory. Otherwise say that they do."""
    needed = sum(needs.values())
    free = free_memory_bytes()
    parts = ", ".join(f"{shown_size(size)} for {title}" for title, size in needs.items() if size)
    summary = f"at least {shown_size(needed)} is needed ({parts})" if needed else "no weights are kept there"
    if needed > free:
        raise InputError(f"too little host memory: {summary}, and only {shown_size(free)} is free. {advice}")
    return f"{summary}, and {shown_size(free)} is free"


def _control_groups() -> Iterator[Path]:
    """The folders of this process's groups and all their parents, since the limit of each applies."""
    try:
        memberships = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root = _CGROUPS / "memory" if controllers else _CGROUPS
        group = PurePosixPath(name.lstrip("/"))
        # In a container, only the root of these may exist: it is then the container's own group.
        yield from (root / each for each in (group, *group.parents))


def _room(group: Path, limit: str, usage: str) -> float:
    try:
        return int((group / limit).read_text()) - int((group / usage).read_text())
    except (OSError, ValueError):  # No such file, or the limit is "max".
        return math.inf


def _cached_file_bytes(group: Path) -> int:
    counters = {}
    with suppress(OSError):
        counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # In version 1, only the "total_" counters include the groups below.
    return sum(int(counters.get(f"total_{name}", counters.get(name, 0))) for name in ("active_file", "inactive_file"))
