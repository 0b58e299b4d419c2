"""The loop that plays environments and reports what happened."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qfleet_actors import atari
from qfleet_actors.envs import find_env, make_several
from qfleet_actors.players import Players
from qfleet_core.config_sections import EnvConfig
from qfleet_core.encoding import floats
from qfleet_core.errors import TrainingError
from qfleet_core.spec import Array, Spec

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


def make_envs(
    config: EnvConfig, spec: Spec, seeds: Array, threads: int = 1, stuck_seconds: float = math.inf
) -> Players | atari.AtariGames:
    """One environment for each seed, stepped together and giving frames."""
    config, registration = config.suiting(spec.habits), find_env(config.id)
    if atari.is_batched(registration, config):
        return atari.AtariGames(atari.settings(registration, config), len(seeds), threads)
    return Players(make_several(config, seeds.tolist()), config, spec, stuck_seconds)


class Rollout:
    """Steps environments in next-step autoreset mode, keeping their true scores.

    `frames` holds what the next actions are chosen from, and the next step may overwrite it. After
    an episode's last step that is its final observation, which is what a time limit bootstraps
    from. `first` marks the frames that begin an episode.
    """

    def __init__(
        self, envs: Players | atari.AtariGames, config: EnvConfig, spec: Spec, seeds: Array
    ) -> None:
        self._envs, self._config, self._spec = envs, config, spec
        self._resetting = np.zeros(len(seeds), bool)
        self._running_scores = np.zeros(len(seeds))
        self._scores: list[float] = []
        frames, info = envs.reset(seed=seeds.tolist())
        self._lives = np.array(info.get("lives", 0))
        self._observe(frames, first=np.ones(len(seeds), bool))

    def step(self, actions: Array) -> Step:
        return next(filter(None, self.stepping(actions)))

    def stepping(self, actions: Array) -> Iterator[Step | None]:
        """Yields None while slow environments work, and the step last."""
        for outcomes in self._envs.stepping(actions):
            yield outcomes and self._absorb(*outcomes)

    def _absorb(
        self, frames: Array, rewards: Array, terminal: Array, truncated: Array, info: dict[str, Any]
    ) -> Step:
        require_finite(rewards, "reward", self._config.id)
        real, last = ~self._resetting, terminal | truncated
        if self._config.life_loss_ends_return:
            before = self._lives * real  # a new game's lives say nothing about the last one's
            lives = np.where(info.get("_lives", "lives" in info), info.get("lives", 0), before)
            terminal = terminal | (lives < before)
            self._lives = lives
        self._running_scores += info.get("scores", rewards)
        if last.any():
            if not np.isfinite(self._running_scores).all():  # a wrapper may have hidden it
                require_finite(self._running_scores, "reward", self._config.id)
            self._scores += self._running_scores[last].tolist()
            self._running_scores[last] = 0
        self._observe(frames, first=self._resetting)
        self._resetting = last | info["resetting"] if "resetting" in info else last
        learned = np.clip(rewards, -1, 1) if self._config.clip_rewards else rewards
        return Step(real, learned, terminal, last)

    def take_scores(self) -> list[float]:
        """The true scores of the episodes that have ended since the last call."""
        scores, self._scores = self._scores, []
        return scores

    def close(self) -> None:
        self._envs.close()

    def _observe(self, frames: Array, first: Array) -> None:
        require_finite(floats(self._spec, frames), "observation", self._config.id)
        self.frames, self.first = frames, first


def require_finite(values: Array | float, what: str, env_id: str) -> None:
    if not float(np.abs(values).max(initial=0)) <= _FLOAT32_MAX:
        raise TrainingError(
            f"The environment {env_id} returned a NaN or infinite {what}. Nothing was learned "
            "from it. Fix the environment."
        )
