"""What an algorithm computes from a batch. `update` executes it, and `dqn` is the default."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Generator, Tensor, hstack

from qfleet_core.networks import Network
from qfleet_learner.feed import Batch


class Outcome(NamedTuple):
    losses: Tensor
    """[B] The step applies the importance weights, and descends the mean."""
    priorities: Tensor
    """[B] Not negative, and before the replay's exponent."""
    metrics: dict[str, Tensor]
    """Each is [B] or a scalar, and is averaged. The names are the same for every batch."""

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Outcome":
        metrics = {name: change(values) for name, values in self.metrics.items()}
        return Outcome(change(self.losses), change(self.priorities), metrics)


def joined(outcomes: list[Outcome]) -> Outcome:
    """Those of several batches, or of a batch's parts, end to end."""
    losses, priorities, metrics = zip(*outcomes, strict=True)
    named = {name: hstack([each[name] for each in metrics]) for name in metrics[0]}
    return Outcome(hstack(losses), hstack(priorities), named)


class Objective(Protocol):
    """It may be recorded as a CUDA graph, so it must not read a tensor's value on the host, and
    must draw only from `noise`. The target network, and passes under `no_grad`, are not trained.
    """

    separable: bool
    """Whether parts of a batch may be computed at once: nothing is drawn, and no sample's results
    depend on another's."""

    def __call__(
        self, online: Network, target: Network, batch: Batch, noise: Generator
    ) -> Outcome: ...
