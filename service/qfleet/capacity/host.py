"""What a run needs of the machine that launches it, besides memory and cores."""

import errno
import os
import resource
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qfleet.capacity.plan import Plan
from qfleet.runs.folder import legible
from qfleet_core.errors import BadInputError

_SERIAL_FILES, _RAY_FILES = 32, 256
_FILES_PER_INSTANCE, _FILES_PER_ACTOR = 4, 2
_RAY_LOG_BYTES = 20_000_000
_FIXES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EMFILE: "Raise the limit with `ulimit -n`",
}


def require_basics(serial: bool) -> None:
    """Ray meets each of these lacks with a timeout or a traceback that does not name it."""
    _allow_open_files(_SERIAL_FILES if serial else _RAY_FILES)
    if serial:
        return
    temp = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    for folder in (str(Path.cwd()), temp, *map(str, sys.path)):
        if legible(folder) != folder:
            raise BadInputError(
                f"Ray cannot work with {legible(folder)}, whose name is not UTF-8. Rename the "
                "folder, or use --serial."
            )
    with suppress(FileNotFoundError):  # Ray makes it
        if (free := shutil.disk_usage(temp).free) < _RAY_LOG_BYTES:
            raise BadInputError(
                f"Ray needs {_RAY_LOG_BYTES // 10**6} MB for its logs in {temp}, which has "
                f"{free / 1e6:.1f} MB free. Free some space, or set TMPDIR."
            )


def allow_processes(plan: Plan, serial: bool) -> None:
    """Each process that is talked to takes open files. On Ray, actors hold their own instances."""
    config = plan.config
    actors, each = config.actors.first_count, config.actors.envs_per_actor
    apart = plan.spec.habits.own_process or config.env.own_process
    held = _FILES_PER_INSTANCE * each if apart else 0
    if serial:
        _allow_open_files(_SERIAL_FILES + (actors + 1) * held)
    else:
        _allow_open_files(_RAY_FILES + max(_FILES_PER_ACTOR * actors, held))


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns an error of the system into bad input, whose message begins with `what`."""
    try:
        yield
    except OSError as error:
        fix = f" {_FIXES[error.errno]}." if error.errno in _FIXES else ""
        raise BadInputError(f"{what}: {error}.{fix}") from error


def _allow_open_files(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise BadInputError(
            f"This run needs up to {needed:,} open files, and the limit is {hard:,}. Raise it "
            "with `ulimit -n`."
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
