"""Getting host data onto the learner's device without waiting for the device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from qfleet_core.spec import Array

_ALIGNMENT_BYTES = 64


def writable_by_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def allocate(shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    """Like `torch.empty`, but a CPU's memory comes from NumPy, which asks for huge pages."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return torch.from_numpy(memory[start : start + size].view(dtype).reshape(shape))


@contextmanager
def filling(tensor: Tensor) -> Iterator[Array]:
    """An array to fill, whose values the tensor then takes. Do not use it after the block.

    For a GPU it is pinned memory, and one copy is queued on the current stream. Torch lends that
    memory out again only once the copy is done.
    """
    if writable_by_host(tensor):
        yield tensor.numpy()
        return
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    yield staged.numpy()
    tensor.copy_(staged, non_blocking=True)


def upload(values: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(values.shape, dtype=dtype, device=device)
    with filling(tensor) as array:
        array[...] = values
    return tensor
