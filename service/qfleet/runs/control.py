"""Watching and steering a run from outside, through its board."""

import time
from collections.abc import Callable

from qfleet.runs.boards import open_board
from qfleet.runs.boards.board import Board
from qfleet.runs.folder import Command
from qfleet.runs.status import Status
from qfleet.runs.storage import Location
from qfleet_core.config_sections import MAX_ACTORS
from qfleet_core.errors import BadInputError

_PATIENCE_SECONDS = 30.0


def read_status(run: Location, *, redis: str | None = None) -> Status:
    """How the run is doing, or how it ended."""
    return open_board(run, redis).status()


def scale(run: Location, actors: int, *, redis: str | None = None) -> Status:
    """Asks for this many actors, and waits until the trainer has taken that up."""
    if not 1 <= actors <= MAX_ACTORS:
        raise BadInputError(f"The number of actors should be from 1 to {MAX_ACTORS}, not {actors}.")
    board = open_board(run, redis)
    command = _send(board, actors)
    status = _wait(board, lambda status: command.id in status.answers)
    if refusal := status.answers.get(command.id):
        raise BadInputError(refusal)
    return status


def stop(run: Location, *, redis: str | None = None) -> Status:
    """Asks the run to save and stop, and waits up to 30 s for it to end."""
    board = open_board(run, redis)
    _send(board, None)
    return _wait(board, lambda status: False)


def _send(board: Board, actors: int | None) -> Command:
    status = board.status()
    if not status.live:
        raise BadInputError(f"{board} is not training: its state is {status.state}.")
    board.send(command := Command(actors=actors, epoch=status.epoch))
    return command


def _wait(board: Board, done: Callable[[Status], bool]) -> Status:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (status := board.status()).live and not done(status) and time.monotonic() < deadline:
        time.sleep(0.2)
    return status
