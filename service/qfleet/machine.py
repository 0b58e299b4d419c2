"""The cores and memory that this process may really use, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _cgroup_files(controller: str, name: str) -> Iterator[list[str]]:
    """The words in file `name` of this process's control group and of each group above it.

    The controller is "" under cgroup v2.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            for group in [Path(path), *Path(path).parents]:
                file = CGROUP_ROOT / controllers / group.relative_to("/") / name
                if file.exists():
                    yield file.read_text().split()


def cores() -> int:
    quotas = [
        *_cgroup_files("", "cpu.max"),
        *zip(
            (words[0] for words in _cgroup_files("cpu", "cpu.cfs_quota_us")),
            (words[0] for words in _cgroup_files("cpu", "cpu.cfs_period_us")),
            strict=True,
        ),
    ]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([usable or 1, *limits])


def free_memory_bytes() -> int:
    limits = [*_cgroup_files("", "memory.max"), *_cgroup_files("memory", "memory.limit_in_bytes")]
    numbers = [int(words[0]) for words in limits if words[0].isdigit()]
    return min([psutil.virtual_memory().available, *numbers])
