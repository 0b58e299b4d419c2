"""How much of its GPU the learner's machine uses. A reading that fails is absent, never fatal."""

import math
import time
from contextlib import suppress

import torch

_EVERY_SECONDS = 1.0


class GpuMeter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._read_at = -math.inf
        self._readings: dict[str, float] = {}

    def read(self) -> dict[str, float]:
        """The `gpu_*` fields of a `LearnerReport`, for the whole card, at most a second old."""
        if self._device.type == "cuda" and time.monotonic() - self._read_at >= _EVERY_SECONDS:
            self._read_at, self._readings = time.monotonic(), {}
            with suppress(Exception):
                free, total = torch.cuda.mem_get_info(self._device)
                self._readings |= {"gpu_used_bytes": total - free, "gpu_total_bytes": total}
            with suppress(Exception):  # needs nvidia-ml-py, and a driver that answers it
                self._readings["gpu_busy"] = torch.cuda.utilization(self._device) / 100
        return self._readings
