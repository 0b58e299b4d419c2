"""Whether a process has a GPU, and why torch cannot use it. Only the second loads torch."""

import os
from contextlib import suppress
from pathlib import Path

import pynvml

DEVICE_FOLDER = Path("/dev")


def _card_count() -> int:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    # A container may hold cards without the driver's libraries. Another job's cannot be opened.
    count = 0
    for device in DEVICE_FOLDER.glob("nvidia[0-9]*"):
        with suppress(OSError), device.open("rb"):
            count += 1
    return count


def has_card() -> bool:
    """Whether the driver shows this process a card that CUDA_VISIBLE_DEVICES does not hide."""
    # CUDA reads the list up to its first entry that names no card.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first.startswith(("GPU-", "MIG-")):
        first = "0"
    return first.isdecimal() and int(first) < _card_count()


def torch_fault() -> str | None:
    """For a process that has a card: what keeps torch from it, and the fix."""
    import torch

    if torch.cuda.is_available():
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} is a CPU-only build. Install a CUDA build of torch"
    major = torch.version.cuda.partition(".")[0]
    return (
        f"torch {torch.__version__} finds no driver for CUDA {major}. Upgrade the driver, or "
        "install a build of torch for the CUDA version that nvidia-smi shows. In a container, also "
        "see that LD_LIBRARY_PATH holds the driver's libraries"
    )


def refusal(key: str, setting: str, fault: str) -> str:
    return f"{key}={setting} has a GPU, but {fault}. To train without it, set {key}=cpu."
