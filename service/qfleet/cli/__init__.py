"""The command line: one module a command.

Commands import what they need when they run, so that `--help` is quick.
"""

import importlib
import pkgutil
import signal
import sys

from qfleet.cli.app import app
from qfleet_core.errors import BadInputError, TrainingError


def main() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        app()
    except (BadInputError, TrainingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError) else 2)
