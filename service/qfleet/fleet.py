"""What the supervisor asks of the roles, whether Ray runs them or one process does."""

from typing import Protocol

from qfleet.status import Process
from qfleet_core.records import ActorReport, Evaluation, LearnerReport, ReplayReport, Weights

Report = ActorReport | LearnerReport | ReplayReport | Evaluation


class Fleet(Protocol):
    @property
    def ready(self) -> bool:
        """Start-up is over."""

    @property
    def exhausted(self) -> bool:
        """`stop.env_steps` is reached, and all that it earned has been trained."""

    @property
    def evaluation_is_affordable(self) -> bool:
        """Evaluation has not yet used up its share of the run."""

    def advance(self) -> list[Report]:
        """Lets the roles work for a fraction of a second, and gives what they reported."""

    def weights(self) -> Weights:
        """The weights last published."""

    def evaluate(self, weights: Weights, number: int) -> None:
        """Starts the run's `number`th evaluation, in place of any under way."""

    def halt(self) -> list[Report]:
        """Ends training and publishes the last weights. Evaluation can go on."""

    def processes(self) -> list[Process]: ...

    def close(self) -> None:
        """Closes the environments and ends every process."""
