"""How both sides of benchmarks/replay.py are measured. It needs Linux, and no package."""

import mmap
import time
from collections.abc import Callable
from pathlib import Path


def resident_bytes() -> int:
    """This process's memory, leaving out mapped files such as libraries."""
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - mapped) * mmap.PAGESIZE


def rates(sample: Callable[[], int], seconds: float, repeats: int) -> list[float]:
    """Samples a second in each of several spells, after one spell to warm up."""

    def spell() -> float:
        samples, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            samples += sample()
        return samples / elapsed

    spell()
    return [spell() for _ in range(repeats)]
