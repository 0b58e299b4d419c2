"""Using what a run has learned: loading its policy, and scoring it on fresh episodes."""

import os
from contextlib import closing
from pathlib import Path
from statistics import stdev
from typing import Any

from pydantic import BaseModel

from qfleet.boards import open_board
from qfleet.config_check import validate
from qfleet.config_source import allow_imports_from
from qfleet.run_folder import Which
from qfleet_actors import atari
from qfleet_actors.envs import Env, find_env
from qfleet_actors.evaluator import DEFAULT_ENVS, Evaluator
from qfleet_actors.probe import describe, open_env
from qfleet_core.errors import BadInputError
from qfleet_core.policy import Policy
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy
from qfleet_core.seeds import Stream

Run = str | os.PathLike[str]


class Scores(BaseModel, frozen=True):
    """True scores of whole episodes, and the protocol that they were played under."""

    mean: float
    std: float | None
    scores: list[float]
    capped: int
    """Episodes cut off at the protocol's `max_episode_steps`."""
    policy: Which
    updates: int
    protocol: dict[str, Any]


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
    return _open_env(read_policy(run, "best")[0].info)


def evaluate(
    run: Run,
    policy: Which = "best",
    *,
    episodes: int | None = None,
    envs: int = DEFAULT_ENVS,
    seed: int = 0,
    redis: str | None = None,
) -> Scores:
    """Plays episodes that training never used. `envs` changes the speed and not the scores."""
    saved, which = read_policy(run, policy, redis)
    if envs < 1:
        raise BadInputError(f"envs={envs} should be at least 1.")
    settings = saved.info.eval.model_dump() | ({} if episodes is None else {"episodes": episodes})
    checked = validate({"env": saved.info.env, "eval": settings, "seed": seed}, {})
    info = saved.info.model_copy(update={"eval": checked.eval})
    _open_env(info).close()
    with closing(Evaluator(info, envs)) as evaluator:
        result = evaluator.evaluate(saved.weights, seed, Stream.FRESH_EVALUATION)
    return Scores(
        mean=result.mean,
        std=stdev(result.scores) if len(result.scores) > 1 else None,
        scores=result.scores,
        capped=result.capped,
        policy=which,
        updates=saved.weights.version,
        protocol=_protocol(info, seed),
    )


def _open_env(info: PolicyInfo) -> Env:
    allow_imports_from(Path.cwd())
    env = open_env(info.env)
    if (spec := describe(env, info.env)) != info.spec:
        env.close()
        raise BadInputError(
            f"{info.env.id} has changed since training: it was {info.spec}, and is now {spec}."
        )
    return env


def _protocol(info: PolicyInfo, seed: int) -> dict[str, Any]:
    protocol = {
        "env_id": info.env.id,
        "env_kwargs": info.env.kwargs,
        "episodes": info.eval.episodes,
        "seed": seed,
        "epsilon": info.eval.epsilon,
        "max_episode_steps": info.eval.max_episode_steps,
        "rewards": "unclipped",
        "episode": "whole game",
    }
    if atari.is_atari(registration := find_env(info.env.id)):
        settings = atari.settings(registration, info.env.kwargs)
        protocol["sticky_actions"] = settings["repeat_action_probability"]
        protocol["max_frames"] = settings["max_num_frames_per_episode"]
    return protocol
