"""Choosing actions from Q-values, for actors, tables and evaluation alike."""

import numpy as np

from qfleet_core.config_sections import ExplorationConfig
from qfleet_core.encoding import without
from qfleet_core.spec import Array


def epsilon_greedy(
    q: Array, epsilon: float | Array, rng: np.random.Generator, barred: Array | None = None
) -> Array:
    """The best action, or with chance ε any action, of those that are not barred.

    q, barred: [E, A]; epsilon: a scalar or [E] -> [E]
    """
    envs, actions = q.shape
    chance, pick = rng.random((2, envs))
    if barred is None:
        any_action = (pick * actions).astype(np.int64)
    else:
        allowed_so_far = (~barred).cumsum(1)
        any_action = (allowed_so_far > (pick * allowed_so_far[:, -1])[:, None]).argmax(1)
    chosen: Array = np.where(chance < epsilon, any_action, without(q, barred).argmax(1))
    return chosen


def boltzmann(
    q: Array, temperature: float, rng: np.random.Generator, barred: Array | None = None
) -> Array:
    """An action drawn from softmax(q / temperature), by the Gumbel-max trick. [E, A] -> [E]"""
    actions: Array = without(q + temperature * rng.gumbel(size=q.shape), barred).argmax(1)
    return actions


def ladder(envs: int, base: float, exponent: float) -> Array:
    """ε for each of all the run's environments (Horgan et al., Ape-X). -> [envs]"""
    return base ** (1 + exponent * np.linspace(0, 1, envs))


class Explorer:
    """One actor's share of the run's exploration."""

    def __init__(self, config: ExplorationConfig, envs: int, rng: np.random.Generator) -> None:
        self._config, self._envs, self._rng = config, envs, rng
        self.env_steps = 0
        """The whole run's progress, which drives the schedules."""
        self.place(0, 1)

    def place(self, index: int, actors: int) -> None:
        """Takes every `actors`-th rung of the ladder, so that each actor spans all of it."""
        config = self._config
        rungs = ladder(actors * self._envs, config.ladder_base, config.ladder_exponent)
        self._rungs = rungs[index::actors].copy()

    @property
    def level(self) -> float:
        """The mean ε, or the temperature."""
        match self._config.kind:
            case "epsilon":
                return self._config.epsilon.at(self.env_steps)
            case "ladder":
                return float(self._rungs.mean())
            case "boltzmann":
                return self._config.temperature.at(self.env_steps)

    def choose(self, q: Array, barred: Array | None = None) -> Array:
        if self._config.kind == "boltzmann":
            return boltzmann(q, self.level, self._rng, barred)
        epsilon = self._rungs if self._config.kind == "ladder" else self.level
        return epsilon_greedy(q, epsilon, self._rng, barred)
