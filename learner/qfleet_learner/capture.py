"""An update recorded once as a CUDA graph, so that the host launches it with one call."""

from collections.abc import Callable

import torch
from torch import Tensor

from qfleet_learner.feed import Batch, mapped

Work = Callable[[], tuple[Tensor, ...]]
Recorder = Callable[[Work, torch.Generator], tuple[Callable[[], None], tuple[Tensor, ...]]]
"""Gives a function that does the work again on the same memory, and the tensors that it fills."""

_WARM_UPS = 3


def cuda_graph(
    work: Work, generator: torch.Generator
) -> tuple[Callable[[], None], tuple[Tensor, ...]]:
    # cuDNN and cuBLAS must have chosen their kernels and workspaces, on a side stream, beforehand.
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for _ in range(_WARM_UPS):
            work()
    main.wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(generator)
    # Torch does not go back to the main stream by itself if the capture fails.
    with (
        torch.cuda.stream(main),
        torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"),
    ):
        outputs = work()
    return graph.replay, outputs


class Captured:
    """Stands in for `update`. Recording runs it a few times, so it moves the weights."""

    def __init__(
        self,
        update: Callable[[Batch], tuple[Tensor, ...]],
        example: Batch,
        generator: torch.Generator,
        record: Recorder,
    ) -> None:
        self._inputs = mapped(example, Tensor.clone)
        self._replay, self._outputs = record(lambda: update(self._inputs), generator)

    def __call__(self, batch: Batch) -> tuple[Tensor, ...]:
        for recorded, new in zip(self._inputs, batch, strict=True):
            if recorded is not None and new is not None:
                recorded.copy_(new)
        self._replay()
        return tuple(output.clone() for output in self._outputs)
