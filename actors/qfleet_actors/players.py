"""Stepping environments as people write them, and storing what they show as frames."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from qfleet_core.config import EnvConfig
from qfleet_core.encoding import Encoder, MisfitError
from qfleet_core.errors import TrainingError
from qfleet_core.spec import Array, Spec

Env = gym.Env[Any, Any]


class EnvFaultError(TrainingError):
    """An environment has broken Gymnasium's contract, or disagrees with its own spaces."""

    def __init__(self, env_id: str, fault: str) -> None:
        super().__init__(env_id, fault)

    def __str__(self) -> str:
        return f"The environment {self.args[0]} must be fixed: {self.args[1]}."


def begin_episode(env: Env, env_id: str, seed: int | None) -> tuple[Any, dict[str, Any]]:
    started: Any = env.reset(seed=seed)
    if not (isinstance(started, tuple) and len(started) == 2):
        raise EnvFaultError(env_id, "reset should return (observation, info), as in Gymnasium")
    return started[0], _info(started[1], env_id)


def _info(info: Any, env_id: str) -> dict[str, Any]:
    if info is not None and not hasattr(info, "get"):
        raise EnvFaultError(env_id, f"info should be a dict, and is {info!r:.60}")
    return info or {}


class Player:
    """One environment, which writes each observation into its own row of `frames`."""

    def __init__(self, env: Env, config: EnvConfig, spec: Spec, frames: Array, row: int) -> None:
        self.env, self.info = env, dict[str, Any]()
        self._config, self._spec, self._encoder = config, spec, Encoder(spec)
        self._frames, self._row = frames, row

    def reset(self, seed: int | None = None) -> None:
        observation, self.info = begin_episode(self.env, self._config.id, seed)
        self._store(observation)

    def step(self, action: int) -> tuple[float, bool, bool]:
        """The reward, and whether the episode terminated or was truncated."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.info = info if type(info) is dict else _info(info, self._config.id)
        self._store(observation, terminated, truncated)
        try:
            number = float(reward if isinstance(reward, float | int) else np.asarray(reward).item())
        except (TypeError, ValueError):
            fault = f"a reward should be one number, and is {reward!r:.60}"
            raise EnvFaultError(self._config.id, fault) from None
        return number, bool(terminated), bool(truncated)

    def _store(self, observation: Any, terminated: bool = False, truncated: bool = False) -> None:
        mask = self.info.get("action_mask") if self._config.use_action_mask else None
        try:
            playable = self._encoder.write(self._frames, self._row, observation, mask)
        except MisfitError as error:
            if terminated:  # nothing is learned from this observation, so the last one will do
                return
            raise EnvFaultError(self._config.id, str(error)) from None
        if mask is not None and not self._spec.masked:
            fault = "it gives an action_mask now, and gave none at the start. Give one from reset"
            raise EnvFaultError(self._config.id, fault)
        if not (playable or terminated or truncated):
            fault = "its action_mask allows no action, but the episode has not ended"
            raise EnvFaultError(self._config.id, fault)


class Players(VectorEnv[Array, Array, Array]):
    """Environments stepped in turn, in next-step autoreset mode.

    Gymnasium's own would merge every `info` into arrays, which is slow and fails on odd contents.
    """

    def __init__(self, envs: list[Env], config: EnvConfig, spec: Spec) -> None:
        self.num_envs, self._counts_lives = len(envs), config.life_loss_ends_return
        self._frames = np.zeros((len(envs), *spec.frame_shape), spec.dtype)
        self._players = [Player(env, config, spec, self._frames, i) for i, env in enumerate(envs)]
        self._ended = [False] * len(envs)

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        assert isinstance(seed, list)
        for player, own_seed in zip(self._players, seed, strict=True):
            player.reset(own_seed)
        self._ended = [False] * self.num_envs
        return self._frames, self._lives()

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        outcomes = []
        for player, action, ended in zip(self._players, actions.tolist(), self._ended, strict=True):
            if ended:
                player.reset()
            outcomes.append((0.0, False, False) if ended else player.step(action))
        rewards, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        self._ended = (terminated | truncated).tolist()
        return self._frames, rewards, terminated, truncated, self._lives()

    def close_extras(self, **kwargs: Any) -> None:
        for player in self._players:
            player.env.close()

    def _lives(self) -> dict[str, Any]:
        if not self._counts_lives:
            return {}
        infos = [player.info for player in self._players]
        lives = np.array([info.get("lives", 0) for info in infos])
        return {"lives": lives, "_lives": np.array(["lives" in info for info in infos])}
