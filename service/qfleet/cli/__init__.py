"""The command line: one module a command.

Commands import what they need when they run, so that `--help` is quick.
"""

import atexit
import importlib
import io
import pkgutil
import signal
import sys

from qfleet.cli.app import app
from qfleet.training.interrupts import ending_signals
from qfleet_core.errors import BadInputError, TrainingError
from qfleet_core.lasting import leave_the_rest

_PANELS = {
    "Train": ("train", "check", "presets", "submit"),
    "Follow a run": ("status", "scale", "stop", "runs", "discover"),
    "Use the result": ("eval", "report", "play", "export", "code"),
    "Small problems with exact answers": ("solve", "selftest"),
}


def load_commands() -> None:
    """Registers every command, in the order and the panels in which `--help` lists them."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    panel_of = {name: panel for panel, names in _PANELS.items() for name in names}
    rank = {name: place for place, name in enumerate(panel_of)}
    for command in app.registered_commands:
        command.name = command.name or getattr(command.callback, "__name__", "")
        command.rich_help_panel = panel_of.get(command.name or "", "More")
    app.registered_commands.sort(key=lambda command: rank.get(command.name or "", len(rank)))


def main() -> None:
    load_commands()
    atexit.register(leave_the_rest)
    for ending in ending_signals():
        signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path that is not UTF-8 is printed as it is
        sys.stdout.reconfigure(errors="surrogateescape")
    arguments, sys.argv[1:] = sys.argv[1:], []  # they are not for an environment that reads them
    try:
        app(arguments, prog_name="qfleet")
    except (BadInputError, TrainingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError) else 2)
