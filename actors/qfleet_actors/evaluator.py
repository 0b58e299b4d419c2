"""The evaluator role: whole episodes, true scores, one frozen policy."""

import time
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from qfleet_actors.envs import Env, make_env
from qfleet_actors.exploration import epsilon_greedy
from qfleet_actors.rollout import require_finite
from qfleet_core.errors import DivergedError
from qfleet_core.inference import Inference
from qfleet_core.policy import q_module
from qfleet_core.records import Evaluation, Weights
from qfleet_core.saved_policy import PolicyInfo
from qfleet_core.seeds import Stream, draw_seeds, generator
from qfleet_core.stacking import FrameStacks

DEFAULT_ENVS = 32


@dataclass
class _Episode:
    number: int
    rng: np.random.Generator
    steps: int = 0


class Evaluator:
    """Each episode has its own seed, so the scores do not depend on how many play at once."""

    def __init__(self, info: PolicyInfo, envs: int = DEFAULT_ENVS, device: str = "cpu") -> None:
        self._info = info
        self._q = Inference(q_module(info), device)
        self._count = min(envs, info.eval.episodes)
        self._envs: list[Env] = []

    def evaluate(self, weights: Weights, seed: int, stream: Stream, *path: int) -> Evaluation:
        """Plays all the episodes in one go."""
        return next(filter(None, self.steps(weights, seed, stream, *path)))

    def steps(
        self, weights: Weights, seed: int, stream: Stream, *path: int
    ) -> Generator[Evaluation | None]:
        """Yields None after each short piece of work, and the result last."""
        started = time.perf_counter()
        spec, config = self._info.spec, self._info.eval
        while len(self._envs) < self._count:
            self._envs.append(make_env(self._info.env))
            yield None
        self._q.load(weights)
        history = FrameStacks(spec, self._count)
        frames = np.zeros((self._count, *spec.frame_shape), spec.dtype)
        scores, capped, steps = [0.0] * config.episodes, 0, 0
        waiting = list(reversed(range(config.episodes)))
        playing: dict[int, _Episode] = {}

        while waiting or playing:
            first = np.zeros(self._count, bool)
            for slot, env in enumerate(self._envs):
                if waiting and slot not in playing:
                    number = waiting.pop()
                    playing[slot] = _Episode(number, generator(seed, stream, *path, number))
                    frames[slot], _ = env.reset(seed=int(draw_seeds(playing[slot].rng, 1)[0]))
                    first[slot] = True
                    yield None
            require_finite(frames, "observation", self._info.env.id)
            history.push(frames, first)
            slots = list(playing)
            q = self._q(history.stacks[slots])
            if not np.isfinite(q).all():
                raise DivergedError("the evaluated policy's Q-values are not finite")
            for row, (slot, action) in enumerate(zip(slots, q.argmax(1).tolist(), strict=True)):
                episode = playing[slot]
                if config.epsilon:
                    action = int(epsilon_greedy(q[row : row + 1], config.epsilon, episode.rng)[0])
                outcome = self._envs[slot].step(action + spec.first_action)
                frames[slot], reward, terminated, truncated, _ = outcome
                scores[episode.number] += float(reward)
                episode.steps += 1
                if terminated or truncated or episode.steps == config.max_episode_steps:
                    capped += not (terminated or truncated)
                    steps += playing.pop(slot).steps
            yield None

        require_finite(np.array(scores), "reward", self._info.env.id)
        yield Evaluation(weights.version, scores, capped, steps, time.perf_counter() - started)

    def close(self) -> None:
        for env in self._envs:
            env.close()
