"""qfleet: distributed deep Q-learning on Ray."""

import importlib
from typing import TYPE_CHECKING

from qfleet_core.errors import BadInputError, TrainingError

if TYPE_CHECKING:
    from qfleet.checking import check
    from qfleet.control import read_status, scale, stop
    from qfleet.exporting import export
    from qfleet.playing import play
    from qfleet.policies import load_policy, make_env
    from qfleet.reporting import report
    from qfleet.scoring import Scores, evaluate
    from qfleet.seed_runs import train_seeds
    from qfleet.solving import policy_iteration, solve, value_iteration
    from qfleet.status import Status
    from qfleet.training import train

__all__ = [
    "BadInputError",
    "Scores",
    "Status",
    "TrainingError",
    "check",
    "evaluate",
    "export",
    "load_policy",
    "make_env",
    "play",
    "policy_iteration",
    "read_status",
    "report",
    "scale",
    "solve",
    "stop",
    "train",
    "train_seeds",
    "value_iteration",
]

# Imported on first use, so that the command line starts without torch or Gymnasium.
_HOMES = {
    "Scores": "scoring",
    "Status": "status",
    "check": "checking",
    "evaluate": "scoring",
    "export": "exporting",
    "load_policy": "policies",
    "make_env": "policies",
    "play": "playing",
    "policy_iteration": "solving",
    "read_status": "control",
    "report": "reporting",
    "scale": "control",
    "solve": "solving",
    "stop": "control",
    "train": "training",
    "train_seeds": "seed_runs",
    "value_iteration": "solving",
}


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'qfleet' has no attribute {name!r}")
        return getattr(importlib.import_module(f"qfleet.{_HOMES[name]}"), name)
