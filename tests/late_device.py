"""A stand-in for a GPU that does nothing until the host waits for it."""

from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from qfleet_learner import staging

_READS = {torch.ops.aten._local_scalar_dense.default}


def _poisoned(shape):
    tensor = torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype)
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 99)


class Event:
    def __init__(self, device):
        self._device, self._place = device, device.queued

    def query(self):
        return self._device.done >= self._place

    def synchronize(self):
        self._device.run_until(self._place)


class LateDevice(TorchDispatchMode):
    """Queues every operation on tensors. Until it has run, its result is rubbish.

    So memory that the host rewrites too soon, or reads too soon, gives wrong numbers.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self._queue, self.done, self.stalls = deque(), 0, 0
        monkeypatch.setattr(staging, "writable_by_host", lambda _: False)
        monkeypatch.setattr(staging, "end_of_queue", lambda: Event(self))

    @property
    def queued(self):
        return self.done + len(self._queue)

    def run_until(self, place):
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            while self.done < place:
                self._queue.popleft()()
                self.done += 1

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _READS:
            self.stalls += 1
            self.run_until(self.queued)
        if (
            func in _READS
            or func.is_view
            or "empty" in func.__name__
            or "unsafe_view" in func.__name__
        ):
            return func(*args, **kwargs)
        # Autograd reuses tensor objects, so the queue keeps its own views of their memory.
        own, own_kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        if func._schema.is_mutable:
            self._queue.append(lambda: func(*own, **own_kwargs))
            return kwargs.get("out", args[0]) if func._schema.returns else None
        zeros, zero_kwargs = tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
        shapes = func(*zeros, **zero_kwargs)
        results = tree_map(lambda each: None if each is None else _poisoned(each), shapes)
        places = [None if each is None else each.detach() for each in tree_leaves(results)]

        def run():
            for place, value in zip(places, tree_leaves(func(*own, **own_kwargs)), strict=True):
                if place is not None:
                    place.copy_(value)

        self._queue.append(run)
        return results
