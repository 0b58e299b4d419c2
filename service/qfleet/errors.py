"""The errors that the package's functions raise."""

from qfleet_core.errors import BadInputError, TrainingError

__all__ = ["BadInputError", "TrainingError"]
