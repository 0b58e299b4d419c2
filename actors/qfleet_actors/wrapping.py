"""The user's wrappers: putting them on, and keeping scores and statistics right beneath them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from qfleet_core import kwargs
from qfleet_core.config_sections import EnvConfig, WrapperConfig
from qfleet_core.errors import BadInputError
from qfleet_core.imports import explain, import_callable

Env = gym.Env[Any, Any]
Layer = gym.Wrapper[Any, Any, Any, Any]

_REARRANGING = (
    wrappers.FilterObservation,
    wrappers.FlattenObservation,
    wrappers.NormalizeObservation,
    wrappers.ReshapeObservation,
    wrappers.TimeAwareObservation,
)
"""Observation wrappers that do the same whatever the size of the numbers."""


class ScoreKeeper(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards that pass through it, before the wrappers outside can change them."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._score: float | None = 0.0

    def reset(self, **options: Any) -> Any:
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        outcome = self.env.step(action)
        if self._score is not None:
            try:
                self._score += float(np.asarray(outcome[1]).item())
            except (TypeError, ValueError):  # such as a vector, of which a wrapper makes a reward
                self._score = None
        return outcome

    def take_score(self) -> float | None:
        """The rewards since the last call, or None if they are not numbers."""
        score, self._score = self._score, None if self._score is None else 0.0
        return score


def layers(env: Env) -> Iterator[Layer]:
    """An environment's wrappers, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def score_taker(env: Env) -> Callable[[], float | None] | None:
    return next(
        (e.take_score for e in (*layers(env), env.unwrapped) if hasattr(e, "take_score")), None
    )


def wrapped(env: Env, config: EnvConfig) -> Env:
    """The environment inside `config.wrappers`. If that fails, it is closed."""
    try:
        if config.scores == "own":
            env = _keeping_score(env, bool(config.wrappers))
        for wrapper in config.wrappers:
            env = _wrapped(env, wrapper, config)
        if config.conventions > 1:
            _take_over_normalising(env, config.clip_rewards)
    except BaseException:
        env.close()
        raise
    return env


def _keeping_score(env: Env, gets_wrappers: bool) -> Env:
    """Wrappers that come with an environment are part of it, bar two that are only for learning."""
    aids = [e for e in layers(env) if isinstance(e, wrappers.NormalizeReward | wrappers.ClipReward)]
    if aids:
        aids[-1].env = ScoreKeeper(aids[-1].env)
        return env
    return ScoreKeeper(env) if gets_wrappers else env


def _wrapped(env: Env, wrapper: WrapperConfig, config: EnvConfig) -> Env:
    wrap = import_callable(wrapper.id, "env.wrappers")
    try:
        tuples = kwargs.tuple_parameters(wrap) if config.conventions > 1 else set()
        outer = kwargs.call(partial(wrap, env), wrapper.kwargs, tuples)
        if not isinstance(outer, gym.Env):
            raise TypeError(f"it returned {outer!r:.60} in place of an environment")
    except BadInputError:
        raise
    except Exception as error:
        raise BadInputError(
            f"env.wrappers: {wrapper.id} with kwargs={wrapper.kwargs} failed. {explain(error)}"
        ) from error
    return outer


def _take_over_normalising(env: Env, clips_rewards: bool) -> None:
    """Gymnasium's normalisers keep statistics in each instance, which no saved policy would have.

    They are set to change nothing, and the network does their work. One that the user has frozen
    is already the same everywhere.
    """
    chain = list(layers(env))
    for depth, layer in enumerate(chain):
        outside = chain[:depth]
        if isinstance(layer, wrappers.NormalizeObservation) and layer.update_running_mean:
            layer.update_running_mean = False
            if any(map(_reads_values, outside)):
                raise BadInputError(
                    f"{type(next(filter(_reads_values, outside))).__name__} works on the output of "
                    "NormalizeObservation, whose statistics no saved policy would have. qfleet "
                    "standardises and limits observations itself: remove NormalizeObservation, or "
                    "put it last."
                )
            layer.epsilon, layer.obs_rms.mean[...], layer.obs_rms.var[...] = 0.0, 0, 1
        # Whatever expects normalised rewards must get them. The score is safe beneath.
        needed = clips_rewards or any(isinstance(each, gym.RewardWrapper) for each in outside)
        if isinstance(layer, wrappers.NormalizeReward) and layer.update_running_mean and not needed:
            layer.update_running_mean, layer.epsilon = False, 0.0
            layer.return_rms.var = np.ones(())


def _reads_values(layer: Layer) -> bool:
    return isinstance(layer, gym.ObservationWrapper) and not isinstance(layer, _REARRANGING)


def idle_normalisers(env: Env) -> list[str]:
    kinds = (wrappers.NormalizeObservation, wrappers.NormalizeReward)
    idle = [layer for layer in layers(env) if isinstance(layer, kinds) and not layer.epsilon]
    return [kind.__name__ for kind in kinds if any(isinstance(layer, kind) for layer in idle)]
