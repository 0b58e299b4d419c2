"""Which floats a torso computes in."""

import torch

from qfleet_core.config import Config

VALUE_TOLERANCE = 0.05
"""How far values in bfloat16 may lie from those in float32, as a share of their length."""


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def learning_dtype(config: Config, device: torch.device) -> torch.dtype:
    wanted = config.learner.precision
    halved = has_bfloat16(device) if wanted == "auto" else wanted == "bfloat16"
    return torch.bfloat16 if halved and config.network.has_torso else torch.float32


def acting_dtype(config: Config) -> torch.dtype:
    """An actor's batch is too small for a GPU to gain from bfloat16."""
    cpu = torch.device("cpu")
    gains = config.actors.device == "cpu" and has_bfloat16(cpu)
    return learning_dtype(config, cpu) if gains else torch.float32
