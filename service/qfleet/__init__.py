"""qfleet: distributed deep Q-learning on Ray."""

import importlib
from typing import TYPE_CHECKING

from qfleet_core.errors import BadInputError, TrainingError

if TYPE_CHECKING:
    from qfleet.control import read_status, scale, stop
    from qfleet.policies import evaluate, load_policy, make_env
    from qfleet.solving import policy_iteration, solve, value_iteration
    from qfleet.training import train

__all__ = [
    "BadInputError",
    "TrainingError",
    "evaluate",
    "load_policy",
    "make_env",
    "policy_iteration",
    "read_status",
    "scale",
    "solve",
    "stop",
    "train",
    "value_iteration",
]

# Imported on first use, so that the command line starts without torch or Gymnasium.
_HOMES = {
    "evaluate": "policies",
    "load_policy": "policies",
    "make_env": "policies",
    "policy_iteration": "solving",
    "read_status": "control",
    "scale": "control",
    "solve": "solving",
    "stop": "control",
    "train": "training",
    "value_iteration": "solving",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'qfleet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qfleet.{_HOMES[name]}"), name)
