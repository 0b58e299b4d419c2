"""Using what a run has learned: loading its policy, and the environment that it takes."""

import sys
from contextlib import AbstractContextManager

from qfleet.runs.boards import open_board
from qfleet.runs.folder import Which
from qfleet.runs.storage import Location
from qfleet.user_code.trust import admit
from qfleet_actors.envs import open_env
from qfleet_actors.spaces import describe
from qfleet_actors.wrapping import Env
from qfleet_core.errors import BadInputError
from qfleet_core.patching import replaced
from qfleet_core.policy import Policy
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy


def read_policy(
    run: Location, which: Which, redis: str | None = None, trust: bool = False, *, env: bool = True
) -> tuple[SavedPolicy, Which]:
    """The policy, and which it is, once its code has been cleared and made importable.

    Without `env`, that is only the network's code, and the environment must not be made.
    """
    saved, which = stored_policy(run, which, redis)
    with command_line(saved.info):
        admit(saved.info, run, trust, env)
    return saved, which


def stored_policy(
    run: Location, which: Which, redis: str | None = None
) -> tuple[SavedPolicy, Which]:
    """Only reads. Until the first evaluation, the latest policy stands for the best."""
    if which not in ("best", "latest"):
        raise BadInputError(f"policy={which} should be best or latest.")
    board = open_board(run, redis)
    status = board.status()
    for candidate in (which, "latest", "best"):
        if found := board.policy(candidate):
            return found, candidate
    raise BadInputError(f"{board} holds no policy: the run is {status.state} and has saved none.")


def load_policy(
    run: Location, policy: Which = "best", *, redis: str | None = None, trust: bool = False
) -> Policy:
    """The run's best evaluated policy, or its latest. `trust` runs a stranger's network code."""
    return Policy(read_policy(run, policy, redis, trust, env=False)[0])


def make_env(run: Location, *, redis: str | None = None, trust: bool = False) -> Env:
    """One environment as evaluation plays it, whose observations the run's policy takes."""
    info = read_policy(run, "best", redis, trust)[0].info
    with command_line(info):
        return open_trained_env(info)


def command_line(info: PolicyInfo) -> AbstractContextManager[None]:
    """An environment that read the command line in training reads the same one again."""
    return replaced(sys, argv=[*sys.argv[:1], *(info.code.arguments or sys.argv[1:])])


def open_trained_env(info: PolicyInfo) -> Env:
    env = open_env(info.eval_env, seed=None)
    if (spec := describe(env, info.env, info.spec.masked)) != info.spec:
        env.close()
        raise BadInputError(
            f"{info.env.id} has changed since training: it was {info.spec}, and is now {spec}."
        )
    return env
