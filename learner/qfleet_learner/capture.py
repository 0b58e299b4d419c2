"""An update recorded once as a CUDA graph, so that the host launches it with one call."""

from collections.abc import Callable

import torch
from torch import Tensor

from qfleet_learner.feed import Batch, mapped
from qfleet_learner.objective import Outcome

Work = Callable[[], Outcome]
Recorder = Callable[[Work, torch.Generator], tuple[Callable[[], None], Outcome]]
"""Gives a function that does the work again on the same memory, and the tensors that it fills."""

_WARM_UPS = 3


def cuda_graph(work: Work, generator: torch.Generator) -> tuple[Callable[[], None], Outcome]:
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


def captured(
    update: Callable[[Batch], Outcome], example: Batch, generator: torch.Generator, record: Recorder
) -> Callable[[Batch], Outcome]:
    """Stands in for `update`. Recording runs it a few times, so it moves the weights."""
    inputs = mapped(example, Tensor.clone)
    replay, outcome = record(lambda: update(inputs), generator)

    def replayed(batch: Batch) -> Outcome:
        for recorded, new in zip(inputs, batch, strict=True):
            if recorded is not None and new is not None:
                recorded.copy_(new)
        replay()
        return outcome.mapped(Tensor.clone)

    return replayed
