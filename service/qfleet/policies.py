"""Using what a run has learned: loading its policy, and the environment that it takes."""

import os
from pathlib import Path

from qfleet.boards import open_board
from qfleet.config_source import allow_imports_from
from qfleet.run_folder import Which
from qfleet_actors.envs import Env
from qfleet_actors.probe import describe, open_env
from qfleet_core.errors import BadInputError
from qfleet_core.policy import Policy
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy

Run = str | os.PathLike[str]


def read_policy(run: Run, which: Which, redis: str | None = None) -> tuple[SavedPolicy, Which]:
    """The policy, and which it is: until the first evaluation, the latest stands for the best."""
    if which not in ("best", "latest"):
        raise BadInputError(f"policy={which} should be best or latest.")
    board = open_board(run, redis)
    status = board.status()
    for candidate in (which, "latest", "best"):
        if found := board.policy(candidate):
            return found, candidate
    raise BadInputError(f"{board} holds no policy: the run is {status.state} and has saved none.")


def load_policy(run: Run, policy: Which = "best", *, redis: str | None = None) -> Policy:
    """The run's best evaluated policy, or its latest."""
    return Policy(read_policy(run, policy, redis)[0])


def make_env(run: Run) -> Env:
    """One environment whose observations are what the run's policy takes."""
    return open_trained_env(read_policy(run, "best")[0].info)


def open_trained_env(info: PolicyInfo) -> Env:
    allow_imports_from(Path.cwd())
    env = open_env(info.env)
    if (spec := describe(env, info.env)) != info.spec:
        env.close()
        raise BadInputError(
            f"{info.env.id} has changed since training: it was {info.spec}, and is now {spec}."
        )
    return env
