"""What the supervisor asks of the roles, whether Ray runs them or one process does."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from qfleet.runs.roles import Role
from qfleet.runs.status import Process
from qfleet_core.errors import TrainingError
from qfleet_core.records import (
    ActorReport,
    Evaluation,
    GateReport,
    LearnerReport,
    LearnerState,
    ReplayFile,
    ReplayReport,
    Weights,
)
from qfleet_core.seeds import Stream

STALL_SECONDS = 5.0
"""A wait this long is named in the status."""


class RoleLostError(TrainingError):
    """A role died while it was being asked for something."""


class Restart(NamedTuple):
    role: Role


class Restored(NamedTuple):
    updates: int


class Snapshot(NamedTuple):
    """The state at one moment, to be fetched from any thread while training goes on."""

    learner: Callable[[], LearnerState]
    replay: Callable[[], tuple[GateReport, Sequence[Iterable[ReplayFile]]]] | None = None
    """Each shard's files, and the counts that go with them."""


class Task(NamedTuple):
    """An evaluation to play."""

    weights: Weights
    episodes: tuple[Stream, int]
    """With the run's seed, this decides the seed of each episode."""


Report = ActorReport | LearnerReport | ReplayReport | GateReport | Evaluation | Restart | Restored


class Fleet(Protocol):
    effort: float
    """The work done so far, in a unit of the fleet's own."""
    free_evaluation: float
    """The effort that evaluation may take, however short the run."""
    exhausted: bool
    """`stop.env_steps` is reached, and all that it earned has been trained."""
    cores: int
    """Of this machine, or of the cluster as it is now."""
    waiting_for: str | None
    """What holds the roles up, if they make no progress."""
    missing: str | None
    """What the cluster lacks, if roles are waiting for room."""

    @property
    def ready(self) -> bool:
        """The learner and the replay are up: neither is starting or being restored."""

    @property
    def has_model(self) -> bool:
        """The learner is up, whatever the replay is doing."""

    def advance(self) -> list[Report]:
        """Lets the roles work for a fraction of a second, and gives what they reported."""

    def weights(self) -> Weights | None:
        """The weights last published, unless they were lost with the learner."""

    def evaluate(self, task: Task) -> None:
        """Starts an evaluation, in place of any under way."""

    def effort_of(self, evaluation: Evaluation) -> float: ...

    def scale(self, actors: int) -> None:
        """Raises BadInputError if that many cannot be run."""

    def snapshot(self, saved_keys: Sequence[int] | None) -> Snapshot:
        """The learner, and each shard from its first unsaved key on. With None, no replay."""

    def halt(self) -> list[Report]:
        """Ends training and publishes the last weights. Evaluation can go on."""

    def processes(self) -> list[Process]: ...

    def close(self) -> None:
        """Closes the environments and ends every process."""
