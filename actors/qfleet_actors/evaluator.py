"""The evaluator role: whole episodes, true scores, one frozen policy."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
import torch

from qfleet_actors.envs import Env, make_env
from qfleet_actors.exploration import epsilon_greedy
from qfleet_actors.players import Player
from qfleet_actors.rollout import require_finite
from qfleet_core.encoding import floats, forbidden, without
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
    index: int
    rng: np.random.Generator
    steps: int = 0


class Evaluator:
    """Each episode has its own seed, so the scores do not depend on how many play at once.

    It plays the episodes with the given `numbers`, and by default all of them.
    """

    def __init__(
        self,
        info: PolicyInfo,
        envs: int = DEFAULT_ENVS,
        device: str = "cpu",
        wrap: Callable[[Env], Env] | None = None,
        numbers: range | None = None,
    ) -> None:
        self._info, self._wrap = info, wrap
        self._q = Inference(q_module(info), device)
        self._numbers = range(info.eval.episodes) if numbers is None else numbers
        self._count = min(envs, len(self._numbers))
        self._frames = np.zeros((self._count, *info.spec.frame_shape), info.spec.dtype)
        self._players: list[Player] = []

    def evaluate(self, weights: Weights, seed: int, stream: Stream, *path: int) -> Evaluation:
        """Plays all the episodes in one go."""
        return next(filter(None, self.steps(weights, seed, stream, *path)))

    def steps(
        self, weights: Weights, seed: int, stream: Stream, *path: int
    ) -> Generator[Evaluation | None]:
        """Yields None after each short piece of work, and the result last."""
        started = time.perf_counter()
        spec, config = self._info.spec, self._info.eval
        frames, players = self._frames, self._players
        while len(players) < self._count:
            env = make_env(self._info.eval_env)
            env = self._wrap(env) if self._wrap else env
            players.append(Player(env, self._info.env, spec, frames, len(players)))
            yield None
        self._q.load(weights)
        history = FrameStacks(spec, self._count)
        scores, capped, steps = [0.0] * len(self._numbers), 0, 0
        waiting = list(reversed(list(enumerate(self._numbers))))
        playing: dict[int, _Episode] = {}

        while waiting or playing:
            first = np.zeros(self._count, bool)
            for slot, player in enumerate(players):
                if waiting and slot not in playing:
                    index, number = waiting.pop()
                    playing[slot] = _Episode(index, generator(seed, stream, *path, number))
                    player.reset(seed=int(draw_seeds(playing[slot].rng, 1)[0]))
                    first[slot] = True
                    yield None
            require_finite(floats(spec, frames), "observation", self._info.env.id)
            history.push(frames, first)
            slots = list(playing)
            q = self._q(history.stacks[slots])
            if not np.isfinite(q).all():
                raise DivergedError("the evaluated policy's Q-values are not finite")
            barred = forbidden(spec, frames[slots]) if spec.masked else None
            best = without(q, barred).argmax(1).tolist()
            for row, (slot, action) in enumerate(zip(slots, best, strict=True)):
                episode = playing[slot]
                if config.epsilon:
                    own = None if barred is None else barred[[row]]
                    action = int(epsilon_greedy(q[[row]], config.epsilon, episode.rng, own)[0])
                reward, terminated, truncated = players[slot].step(action + spec.first_action)
                scores[episode.index] += reward
                episode.steps += 1
                if terminated or truncated or episode.steps == config.max_episode_steps:
                    capped += not terminated
                    steps += playing.pop(slot).steps
            yield None

        require_finite(np.array(scores), "reward", self._info.env.id)
        yield Evaluation(weights.version, scores, capped, steps, time.perf_counter() - started)

    def close(self) -> None:
        for player in self._players:
            player.env.close()


def evaluate_in_threads(
    info: PolicyInfo, envs: int, threads: int, weights: Weights, seed: int, stream: Stream
) -> Evaluation:
    """Deals the episodes out to `threads` evaluators, which play at most `envs` at once in all.

    For environments that release the GIL and share nothing. It leaves torch with one thread.
    """
    started, over = time.perf_counter(), threading.Event()

    def play(evaluator: Evaluator) -> Evaluation | None:
        torch.set_num_threads(1)
        steps = evaluator.steps(weights, seed, stream)
        return next(result for result in steps if result or over.is_set())

    with ExitStack() as stack:
        evaluators = []
        for thread in range(threads):
            numbers = range(thread, info.eval.episodes, threads)
            own = Evaluator(info, len(range(thread, envs, threads)), numbers=numbers)
            evaluators.append(stack.enter_context(closing(own)))
        pool = stack.enter_context(ThreadPoolExecutor(threads, "qfleet-evaluator"))
        stack.callback(over.set)  # after an error or Ctrl-C, the others must not play on
        plays = {pool.submit(play, each): thread for thread, each in enumerate(evaluators)}
        scores, capped, steps = [0.0] * info.eval.episodes, 0, 0
        for done in as_completed(plays):
            part = done.result()
            assert part is not None
            scores[plays[done] :: threads] = part.scores
            capped, steps = capped + part.capped, steps + part.steps
    return Evaluation(weights.version, scores, capped, steps, time.perf_counter() - started)
