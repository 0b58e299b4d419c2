"""The run board: where a run shows its status and policies, and finds its commands."""

from qfleet.boards.board import Board, Command
from qfleet.boards.folder import FolderBoard
from qfleet.run_folder import RunFolder
from qfleet.storage import Location

__all__ = ["Board", "Command", "open_board"]


def open_board(run: Location, redis_url: str | None = None) -> Board:
    """The board of the run in a folder or, with a URL, of the run of that name in Redis."""
    if redis_url is None:
        return FolderBoard(RunFolder(run))
    from qfleet.boards.redis import RedisBoard

    return RedisBoard(redis_url, str(run))
