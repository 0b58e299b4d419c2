"""The two ways in which a command fails, and phrases that their messages share."""

import difflib
from collections.abc import Iterable, Sequence
from importlib.util import find_spec


class BadInputError(ValueError):
    """Something that the user gave cannot work. The message names it and the fix."""


class TrainingError(RuntimeError):
    """A run that started well cannot go on."""


class DivergedError(TrainingError):
    """The network's numbers are no longer finite."""

    def __init__(self, where: str) -> None:
        super().__init__(where)

    def __str__(self) -> str:
        return f"Training diverged: {self.args[0]}. Lower learner.learning_rate."


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, or nothing if none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise BadInputError(
            f"{purpose} needs {missing[0]}, from qfleet's `{extra}` extra: in qfleet's source "
            f'folder, run pip install ".[{extra}]".'
        )


def some_of(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
