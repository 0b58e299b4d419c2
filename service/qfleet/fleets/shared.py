"""What the serial fleet and the one on Ray both do with their roles."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from qfleet.runs.checkpoints import Checkpoints, Manifest
from qfleet_core.records import Draw, LearnerState, Priorities, Weights

if TYPE_CHECKING:
    from qfleet_learner.learner import Learner


def saved_learner(checkpoints: Checkpoints, manifest: Manifest | None) -> LearnerState | None:
    return checkpoints.model(manifest).learner if manifest else None


def begin(learner: "Learner", start: LearnerState | Weights | None) -> None:
    """From a checkpoint, from another run's weights, or afresh."""
    if isinstance(start, LearnerState):
        learner.restore(start)
    elif start:
        learner.adopt(start)


def refill(
    checkpoints: Checkpoints, manifest: Manifest | None, load: Callable[[int, bytes], int]
) -> int:
    """Gives the transitions stored in all. `load` takes a file into a shard, and gives its size."""
    files = checkpoints.replay_files(manifest) if manifest else ()
    return sum({shard: load(shard, data) for shard, data in files}.values())


def training(
    learner: "Learner",
    draw: Draw,
    publish: Callable[[Weights], object],
    reprioritise: Callable[[Priorities], object],
) -> Iterator[None]:
    """Trains on a draw and sends each result on its way. Yields after each piece of work."""
    for result in learner.train(draw):
        if isinstance(result, Weights):
            publish(result)
        elif result:
            reprioritise(result)
        yield
