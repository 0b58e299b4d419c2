"""What every kind of board does."""

from typing import Protocol

from qfleet.runs.folder import Command, Which
from qfleet.runs.status import Status
from qfleet_core.saved_policy import SavedPolicy


class Board(Protocol):
    """A board that cannot be reached raises OSError."""

    def status(self) -> Status:
        """Raises BadInputError if there is no such run."""

    def policy(self, which: Which) -> SavedPolicy | None: ...

    def send(self, command: Command) -> None: ...

    def write_status(self, status: Status) -> None: ...

    def write_policy(self, which: Which, policy: SavedPolicy) -> None: ...

    def has_policy(self, which: Which) -> bool: ...

    def take_commands(self) -> list[Command]:
        """The commands sent since the last call, oldest first."""
