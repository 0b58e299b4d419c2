"""Finding what a config names as `module:name`."""

import importlib
import sys
import traceback
from types import ModuleType
from typing import Any

from qfleet_core.errors import BadInputError, did_you_mean

imported_here: set[str] = set()
"""The modules that qfleet was the first to import, so that no script has changed them."""


def explain(error: BaseException) -> str:
    """An error in the user's code, with the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    places = [f for f in frames if "importlib" not in f.filename and "qfleet_" not in f.filename]
    own = [f for f in places if "site-packages" not in f.filename] or places
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


def import_module(module: str, setting: str) -> ModuleType:
    """Errors begin with `setting`, such as env.id=maze:Maze-v0."""
    if module not in sys.modules:
        imported_here.add(module)
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        advice = ""
        if module.endswith(".py") or "/" in module:
            advice = " Name the module as `import` would, with no folder and no .py."
        elif isinstance(error, SystemExit):
            advice = " If it parses the command line, give its arguments defaults."
        elif isinstance(error, ModuleNotFoundError):
            advice = (
                " The module must be installed, in the current folder or beside the config file."
            )
        raise BadInputError(
            f"{setting}: importing {module} failed with {explain(error)}.{advice}"
        ) from error


def import_callable(path: str, key: str) -> Any:
    module_name, _, name = path.partition(":")
    module = import_module(module_name, f"{key}={path}")
    if not callable(found := getattr(module, name, None)):
        raise BadInputError(
            f"{key}={path}: {module_name} has no class or function {name}."
            f"{did_you_mean(name, set(dir(module)) - {name})}"
        )
    return found
