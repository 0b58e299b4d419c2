"""Scoring a run's policy on fresh episodes."""

from contextlib import closing
from statistics import stdev
from typing import Any

from pydantic import BaseModel

from qfleet.config_check import validate
from qfleet.policies import Run, open_trained_env, read_policy
from qfleet.run_folder import Which
from qfleet_actors import atari
from qfleet_actors.envs import find_env
from qfleet_actors.evaluator import DEFAULT_ENVS, Evaluator
from qfleet_core.errors import BadInputError
from qfleet_core.saved_policy import PolicyInfo
from qfleet_core.seeds import Stream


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
    open_trained_env(info).close()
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
