"""What every kind of board does."""

import time
import uuid
from typing import Annotated, Protocol

from pydantic import BaseModel, Field

from qfleet.runs.folder import Which
from qfleet.runs.status import Status
from qfleet_core.saved_policy import SavedPolicy


class Command(BaseModel, frozen=True):
    """Scale to a number of actors, or with None stop. Obeying one twice does no harm."""

    actors: Annotated[int, Field(ge=1)] | None = None
    epoch: int
    """The trainer that it is meant for, so that a stop left over does not end the next one."""
    id: str = Field(default_factory=lambda: f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}")


class Board(Protocol):
    """A board that cannot be reached raises OSError."""

    def status(self) -> Status:
        """Raises BadInputError if there is no such run."""

    def policy(self, which: Which) -> SavedPolicy | None: ...

    def send(self, command: Command) -> None: ...

    def post_status(self, status: Status) -> None: ...

    def post_policy(self, which: Which, policy: SavedPolicy) -> None: ...

    def has_policy(self, which: Which) -> bool: ...

    def take_commands(self) -> list[Command]:
        """The commands sent since the last call, oldest first."""
