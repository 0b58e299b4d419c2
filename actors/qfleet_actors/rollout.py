"""The loop that plays environments and reports what happened."""

from typing import NamedTuple

import numpy as np

from qfleet_actors.envs import Envs
from qfleet_core.config import EnvConfig
from qfleet_core.encoding import floats
from qfleet_core.errors import TrainingError
from qfleet_core.spec import Array, Spec
from qfleet_core.stacking import FrameStacks

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Step(NamedTuple):
    """What followed one action in each environment. Every field is [E]."""

    real: Array
    """False where the environment only reset: the action was ignored, and this is no experience."""
    rewards: Array
    """As learned from, so perhaps clipped."""
    terminal: Array
    """Nothing is bootstrapped beyond this step: the episode terminated, or a life was lost."""
    last: Array
    """The episode ended, by termination or by a time limit."""


class Rollout:
    """Steps environments in next-step autoreset mode, keeping their stacks and true scores.

    `stacks` always holds what the next actions are chosen from. After an episode's last step that
    is its final observation, which is what a time limit bootstraps from.
    """

    def __init__(self, envs: Envs, config: EnvConfig, spec: Spec, seeds: Array) -> None:
        self._envs, self._config, self._spec = envs, config, spec
        self._history = FrameStacks(spec, envs.num_envs)
        self.stacks = self._history.stacks
        self._resetting = np.zeros(envs.num_envs, bool)
        self._running_scores = np.zeros(envs.num_envs)
        self._scores: list[float] = []
        frames, info = envs.reset(seed=seeds.tolist())
        self._lives = np.array(info.get("lives", 0))
        self._observe(frames)

    def step(self, actions: Array) -> Step:
        frames, rewards, terminal, truncated, info = self._envs.step(
            actions + self._spec.first_action
        )
        self._check("reward", rewards)
        real, last = ~self._resetting, terminal | truncated
        if self._config.life_loss_ends_return:
            before = self._lives * real  # a new game's lives say nothing about the last one's
            lives = np.where(info.get("_lives", "lives" in info), info.get("lives", 0), before)
            terminal = terminal | (lives < before)
            self._lives = lives
        self._running_scores += rewards
        if last.any():
            self._scores += self._running_scores[last].tolist()
            self._running_scores[last] = 0
        self._observe(frames)
        self._resetting = last
        learned = np.clip(rewards, -1, 1) if self._config.clip_rewards else rewards
        return Step(real, learned, terminal, last)

    def take_scores(self) -> list[float]:
        """The true scores of the episodes that have ended since the last call."""
        scores, self._scores = self._scores, []
        return scores

    def close(self) -> None:
        self._envs.close()

    def _observe(self, frames: Array) -> None:
        self._check("observation", floats(self._spec, frames))
        self._history.push(frames, first=self._resetting)

    def _check(self, what: str, values: Array) -> None:
        require_finite(values, what, self._config.id)


def require_finite(values: Array | float, what: str, env_id: str) -> None:
    if not float(np.abs(values).max(initial=0)) <= _FLOAT32_MAX:
        raise TrainingError(
            f"The environment {env_id} returned a NaN or infinite {what}. Nothing was learned "
            "from it. Fix the environment."
        )
