"""Moving data to and from the learner's device without waiting for the device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from qfleet_core.spec import Array

_ALIGNMENT_BYTES = 64


class Event(Protocol):
    """A place in the device's queue."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


def end_of_queue() -> Event:
    event = torch.cuda.Event(blocking=True)  # or a wait would spin, and take an actor's core
    torch.cuda.current_stream().record_event(event)
    return event


def _pinned_like(tensor: Tensor) -> Tensor:
    """Torch lends such memory out again only once the copies that use it are done."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)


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

    For a GPU it is pinned memory, and one copy is queued on the current stream.
    """
    if writable_by_host(tensor):
        yield tensor.numpy()
        return
    staged = _pinned_like(tensor)
    yield staged.numpy()
    tensor.copy_(staged, non_blocking=True)


def upload(values: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(values.shape, dtype=dtype, device=device)
    with filling(tensor) as array:
        array[...] = values
    return tensor


class Download:
    """The values that tensors have once the device has done all that is queued now."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._event = tensors, None
        if not writable_by_host(tensors[0]):
            self._tensors = [_pinned_like(t).copy_(t, non_blocking=True) for t in tensors]
            self._event = end_of_queue()

    @property
    def arrived(self) -> bool:
        return self._event is None or self._event.query()

    def arrays(self) -> list[Array]:
        """Waits until they have arrived."""
        if self._event:
            self._event.synchronize()
        return [tensor.numpy() for tensor in self._tensors]
