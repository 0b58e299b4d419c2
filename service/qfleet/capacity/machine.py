"""The cores and memory that this process may really use, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

# (controller, the limit's file, what memory.stat calls the memory in use), for cgroup v2 and v1.
_MEMORY_FILES = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of each above it. v2's controller is ""."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            for group in [Path(path), *Path(path).parents]:
                yield CGROUP_ROOT / controllers / group.relative_to("/")


def cores() -> int:
    quotas = [_words(group / "cpu.max") for group in _groups("")] + [
        _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        for group in _groups("cpu")
    ]
    limits = [math.ceil(int(q[0]) / int(q[1])) for q in quotas if q and q[0].isdigit()]
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([usable or 1, *limits])


def free_memory_bytes() -> int:
    """Under a limit, what is left of it. Cached files count as free: the kernel gives them up."""
    free = [psutil.virtual_memory().available]
    for controller, limit_file, used_keys in _MEMORY_FILES:
        for group in _groups(controller):
            if (limit := _words(group / limit_file)) and limit[0].isdigit():
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                free.append(int(limit[0]) - sum(int(stat.get(key, 0)) for key in used_keys))
    return max(0, min(free))
