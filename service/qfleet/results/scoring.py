"""Scoring a run's policy on fresh episodes."""

from collections.abc import Callable
from contextlib import closing
from statistics import stdev
from typing import Any

import torch
from pydantic import BaseModel

from qfleet.capacity import machine
from qfleet.results import atari_scores
from qfleet.results.policies import command_line, open_trained_env, read_policy
from qfleet.results.statistics import Interval, mean_interval
from qfleet.runs.folder import Which
from qfleet.runs.storage import Location
from qfleet.settings.validation import validate
from qfleet_actors.evaluator import Evaluator, evaluate_in_threads
from qfleet_actors.wrapping import Env
from qfleet_core.config_sections import EvalConfig
from qfleet_core.errors import BadInputError
from qfleet_core.records import Evaluation, Weights
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy
from qfleet_core.seeds import Stream, keeping_globals

_ENVS_PER_THREAD = 32
"""With less work each, torch's threads mostly wait for one another, at length on a busy machine."""
_GAMES_PER_THREAD = 4


class HumanNormalised(BaseModel, frozen=True):
    """An Atari score on a scale where 0 is random play and 1 is human."""

    mean: float
    interval: Interval | None
    random_score: float
    human_score: float
    source: str = atari_scores.CREDIT
    caveat: str | None
    """How the protocol of the reference scores differs from this one, if it does."""


class Scores(BaseModel, frozen=True):
    """True scores of whole episodes, and the protocol that they were played under."""

    mean: float
    interval: Interval | None
    """The 95% confidence interval of the mean, by Student's t. One episode gives none."""
    std: float | None
    scores: list[float]
    capped: int
    """Episodes cut off by one of the protocol's limits or by the environment's own."""
    human_normalised: HumanNormalised | None
    """For whole games of the 57 standard Atari games."""
    not_normalised: str | None = None
    """Why one of those games has no human-normalised score."""
    policy: Which
    updates: int
    protocol: dict[str, Any]


def evaluate(
    run: Location,
    policy: Which = "best",
    *,
    episodes: int | None = None,
    envs: int | None = None,
    seed: int = 0,
    redis: str | None = None,
    trust: bool = False,
) -> Scores:
    """Plays episodes that training never used. `envs` changes the speed and not the scores.

    By default it plays as many at once as one of the run's actors did, up to 32.
    """
    saved, which = read_policy(run, policy, redis, trust)
    return score_policy(saved, which, episodes=episodes, envs=envs, seed=seed)


def score_policy(
    saved: SavedPolicy,
    which: Which,
    *,
    episodes: int | None,
    envs: int | None,
    seed: int,
    render: bool = False,
    wrap: Callable[[Env], Env] | None = None,
) -> Scores:
    """`render` asks each environment for pictures. `wrap` may watch it, but not change it."""
    for name, count in (("envs", envs), ("episodes", episodes)):
        if count is not None and count < 1:
            raise BadInputError(f"{name}={count} should be at least 1.")
    episodes = episodes or saved.info.eval.episodes or EvalConfig().episodes
    settings = saved.info.eval.model_dump() | {"episodes": episodes}
    checked = validate({"env": saved.info.env, "eval": settings, "seed": seed}, {})
    info = saved.info.model_copy(update={"eval": checked.eval})
    with keeping_globals(), command_line(info):
        watched = _rendering(info) if render else info
        open_trained_env(watched).close()
        result = _play(watched, saved.weights, min(envs or info.envs_at_once, episodes), seed, wrap)
    return Scores(
        mean=result.mean,
        interval=mean_interval(result.scores),
        std=stdev(result.scores) if len(result.scores) > 1 else None,
        scores=result.scores,
        capped=result.capped,
        human_normalised=_human_normalised(info, result),
        not_normalised=atari_scores.objection(
            info.eval_env, info.eval.max_episode_steps, capped=result.capped > 0
        ),
        policy=which,
        updates=saved.weights.version,
        protocol=_protocol(info, seed),
    )


def _play(
    info: PolicyInfo, weights: Weights, envs: int, seed: int, wrap: Callable[[Env], Env] | None
) -> Evaluation:
    """Atari games spread over the cores, unless they are wrapped in code that may not allow it."""
    stream, threads = Stream.FRESH_EVALUATION, min(machine.cores(), envs // _GAMES_PER_THREAD)
    torch.set_num_threads(min(max(1, envs // _ENVS_PER_THREAD), torch.get_num_threads()))
    if threads > 1 and atari_scores.is_native(info.eval_env) and not (wrap or info.env.wrappers):
        return evaluate_in_threads(info, envs, threads, weights, seed, stream)
    with closing(Evaluator(info, envs, wrap=wrap)) as evaluator:
        return evaluator.evaluate(weights, seed, stream)


def _rendering(info: PolicyInfo) -> PolicyInfo:
    kwargs = {**info.eval.env_kwargs, "render_mode": "rgb_array"}
    asked = info.model_copy(update={"eval": info.eval.model_copy(update={"env_kwargs": kwargs})})
    try:
        open_trained_env(asked).close()
    except BadInputError:  # it takes no render_mode, and may draw all the same
        return info
    return asked


def _human_normalised(info: PolicyInfo, result: Evaluation) -> HumanNormalised | None:
    steps, capped = info.eval.max_episode_steps, result.capped > 0
    if (reference := atari_scores.reference(info.eval_env, steps, capped=capped)) is None:
        return None
    normalised = list(map(reference.normalise, result.scores))
    caveats = [reference.caveat] if reference.caveat else []
    if capped and info.eval.max_idle_steps:
        caveats.append("The reference plays on where eval.max_idle_steps cuts a game off.")
    return HumanNormalised(
        mean=sum(normalised) / len(normalised),
        interval=mean_interval(normalised),
        random_score=reference.random,
        human_score=reference.human,
        caveat=" ".join(caveats) or None,
    )


def _protocol(info: PolicyInfo, seed: int) -> dict[str, Any]:
    protocol = {
        "env_id": info.env.id,
        "env_kwargs": info.eval_env.kwargs,
        "wrappers": [wrapper.model_dump() for wrapper in info.env.wrappers],
        "action_masks": info.spec.masked,
        "episodes": info.eval.episodes,
        "seed": seed,
        "epsilon": info.eval.epsilon,
        "max_episode_steps": info.eval.max_episode_steps,
        "max_idle_steps": info.eval.max_idle_steps,
        "rewards": "wrapped" if info.env.wrappers and info.env.scores == "wrapped" else "unclipped",
        "episode": "one life" if atari_scores.ends_at_a_lost_life(info.env) else "whole game",
    }
    if game := atari_scores.game_settings(info.eval_env):
        protocol["sticky_actions"] = game["repeat_action_probability"]
        protocol["max_frames"] = game["max_num_frames_per_episode"]
        protocol["noop_max"] = game["noop_max"]
    return protocol
