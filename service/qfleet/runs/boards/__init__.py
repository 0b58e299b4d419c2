"""The run board: where a run shows its status and policies, and finds its commands."""

import os
from contextlib import suppress
from pathlib import Path

from qfleet.runs.boards.board import Board
from qfleet.runs.folder import RunFolder
from qfleet.runs.storage import Location


def open_board(run: Location, redis_url: str | None = None) -> Board:
    """The board of the run in a folder or, with a URL, of the run of that name in Redis.

    A path to a folder on this machine is not a name, and is never looked up in Redis.
    """
    if redis_url is None or _is_a_folder_here(os.fspath(run)):
        return RunFolder(run)
    from qfleet.runs.boards.redis import RedisBoard

    return RedisBoard(redis_url, str(run))


def _is_a_folder_here(run: str) -> bool:
    with suppress(OSError, RuntimeError):  # another machine's path can be forbidden on this one
        return "/" in run and Path(run).expanduser().is_dir()
    return False
