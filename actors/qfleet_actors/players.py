"""Stepping environments as people write them, and storing what they show as frames."""

import math
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from qfleet_actors.isolation import IsolatedEnv
from qfleet_actors.wrapping import Env, score_taker
from qfleet_core.config_sections import EnvConfig
from qfleet_core.encoding import Encoder, MisfitError
from qfleet_core.errors import TrainingError
from qfleet_core.seeds import seed_globals
from qfleet_core.spec import Array, Spec

Outcomes = tuple[Array, Array, Array, Array, dict[str, Any]]
"""Frames, rewards, terminations, truncations and `info`, as a vector environment gives them."""

_POLL_SECONDS = 0.1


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
    """One environment, which writes each observation into its own row of `frames`.

    An environment in another process can be told of a call beforehand, so that it works meanwhile.
    """

    def __init__(self, env: Env, config: EnvConfig, spec: Spec, frames: Array, row: int) -> None:
        self.env, self.info = env, dict[str, Any]()
        self._config, self._spec, self._encoder = config, spec, Encoder(spec)
        self._frames, self._row = frames, row
        self._take_score = score_taker(env)
        self.isolated = env if isinstance(env, IsolatedEnv) else None
        self.score = 0.0
        """What the last step added to the episode's score. Wrappers may have changed its reward."""

    def begin_reset(self, seed: int | None = None) -> None:
        if self.isolated:
            self.isolated.begin("reset", (seed, None))

    def begin_step(self, action: int) -> None:
        if self.isolated:
            self.isolated.begin("step", self._spec.action(action))

    def reset(self, seed: int | None = None) -> None:
        if seed is not None:
            seed_globals(seed)
        observation, self.info = begin_episode(self.env, self._config.id, seed)
        if self._take_score:
            self._take_score()  # of any steps that a wrapper took inside the reset
        self._store(observation)

    def step(self, action: int) -> tuple[float, bool, bool]:
        """The reward, and whether the episode terminated or was truncated."""
        observation, reward, terminated, truncated, info = self.env.step(self._spec.action(action))
        self.info = info if type(info) is dict else _info(info, self._config.id)
        self._store(observation, terminated, truncated)
        try:
            number = float(reward if isinstance(reward, float | int) else np.asarray(reward).item())
        except (TypeError, ValueError):
            fault = f"a reward should be one number, and is {reward!r:.60}"
            raise EnvFaultError(self._config.id, fault) from None
        own = self._take_score() if self._take_score else None
        self.score = number if own is None else own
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


def waiting_for(envs: Sequence[IsolatedEnv], stuck_seconds: float) -> Iterator[None]:
    """Yields now and then, until all their calls have ended."""
    for env in envs:
        while not env.ready(stuck_seconds):
            if not wait([env.connection], _POLL_SECONDS):
                yield


def close_all(players: Sequence[Player]) -> None:
    for player in players:
        if player.isolated:
            player.isolated.hang_up()
    for player in players:
        player.env.close()


class Players:
    """Environments stepped together, in next-step autoreset mode.

    Gymnasium's own would merge every `info` into arrays, which is slow and fails on odd contents.
    Given `stuck_seconds`, nobody waits for a reset in another process: that environment sits out
    the steps until it is over, as `info["resetting"]` says. Timing then decides the play.
    """

    def __init__(
        self, envs: list[Env], config: EnvConfig, spec: Spec, stuck_seconds: float = math.inf
    ) -> None:
        self._counts_lives = config.life_loss_ends_return
        self._frames = np.zeros((len(envs), *spec.frame_shape), spec.dtype)
        self._players = [Player(env, config, spec, self._frames, i) for i, env in enumerate(envs)]
        self._isolated, self._stuck_seconds = any(p.isolated for p in self._players), stuck_seconds
        self._ended = [False] * len(envs)

    def reset(self, *, seed: list[int]) -> tuple[Array, dict[str, Any]]:
        for player, own_seed in zip(self._players, seed, strict=True):
            player.begin_reset(own_seed)
        for player, own_seed in zip(self._players, seed, strict=True):
            player.reset(own_seed)
        self._ended = [False] * len(seed)
        return self._frames, self._lives()

    def stepping(self, actions: Array) -> Iterator[Outcomes | None]:
        """Yields None between slow calls, so that only one that is stuck is silent for long."""
        chosen, resetting = actions.tolist(), [False] * len(actions)
        if self._isolated:
            yield from self._begin(chosen)
        outcomes, rest_at = [], time.monotonic() + _POLL_SECONDS
        for index, (player, ended) in enumerate(zip(self._players, self._ended, strict=True)):
            if not ended:
                outcomes.append((*player.step(chosen[index]), player.score))
            else:
                outcomes.append((0.0, False, False, 0.0))
                if player.isolated and not player.isolated.ready(self._stuck_seconds):
                    resetting[index] = True
                else:
                    player.reset()
            if time.monotonic() > rest_at:
                yield None
        rewards, terminated, truncated, scores = map(np.array, zip(*outcomes, strict=True))
        last, info = terminated | truncated, self._lives() | {"scores": scores}
        if self._isolated:
            info["resetting"] = np.array(resetting)
            for index in np.flatnonzero(last).tolist():
                self._players[index].begin_reset()
        self._ended = (last | info.get("resetting", False)).tolist()
        yield self._frames, rewards, terminated, truncated, info

    def close(self) -> None:
        close_all(self._players)

    def _begin(self, actions: list[int]) -> Iterator[None]:
        """Sets the steps going, and waits for all that this row needs."""
        stepping, resetting = list[IsolatedEnv](), list[IsolatedEnv]()
        for player, action, ended in zip(self._players, actions, self._ended, strict=True):
            if player.isolated:
                (resetting if ended else stepping).append(player.isolated)
            if not ended:
                player.begin_step(action)
        patient = self._stuck_seconds == math.inf
        yield from waiting_for(stepping + resetting * patient, self._stuck_seconds)
        while (
            resetting and not stepping and not any(e.ready(self._stuck_seconds) for e in resetting)
        ):
            wait([env.connection for env in resetting], _POLL_SECONDS)
            yield

    def _lives(self) -> dict[str, Any]:
        if not self._counts_lives:
            return {}
        infos = [player.info for player in self._players]
        lives = np.array([info.get("lives", 0) for info in infos])
        return {"lives": lives, "_lives": np.array(["lives" in info for info in infos])}
