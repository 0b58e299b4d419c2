"""The evaluator role: whole episodes, true scores, one frozen policy."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np
import torch

from qfleet_actors.envs import make_env, needs_process, start_isolated
from qfleet_actors.exploration import epsilon_greedy
from qfleet_actors.players import Player, close_all, waiting_for
from qfleet_actors.rollout import require_finite
from qfleet_actors.wrapping import Env
from qfleet_core.agent import Agent
from qfleet_core.encoding import floats, forbidden, without
from qfleet_core.errors import DivergedError
from qfleet_core.records import Evaluation, Weights
from qfleet_core.saved_policy import PolicyInfo
from qfleet_core.seeds import Stream, draw_seeds, generator, keeping_globals
from qfleet_core.spec import Array


@dataclass
class _Episode:
    rng: np.random.Generator
    seed: int
    score: float = 0.0
    steps: int = 0
    capped: bool = False
    seen: set[int] = field(default_factory=set)
    """Hashes of the frames since the last reward."""
    idle_steps: int = 0

    def idles(self, frame: Array, reward: float, limit: int) -> bool:
        """Takes in a step, and says whether nothing has been new for `limit` of them."""
        if reward:
            self.seen.clear()
        key = hash(frame.tobytes())
        self.idle_steps = self.idle_steps + 1 if key in self.seen else 0
        self.seen.add(key)
        return self.idle_steps >= limit


class Evaluator:
    """Each episode has its own seed, so the scores do not depend on how many play at once.

    It plays the episodes with the given `numbers`, and by default all of them.
    """

    def __init__(
        self,
        info: PolicyInfo,
        envs: int | None = None,
        device: str = "cpu",
        wrap: Callable[[Env], Env] | None = None,
        numbers: range | None = None,
        stuck_seconds: float = math.inf,
    ) -> None:
        self._info, self._wrap, self._stuck_seconds = info, wrap, stuck_seconds
        self._numbers = range(info.eval.episodes) if numbers is None else numbers
        habits = info.spec.habits
        # Episodes that drew from one generator in turns would depend on one another.
        singly = habits.alone or (habits.global_generators and not habits.own_process)
        self._count = min(1 if singly else envs or info.envs_at_once, len(self._numbers))
        self._agent = Agent(info.network, info.spec, self._count, device)
        self._frames = np.zeros((self._count, *info.spec.frame_shape), info.spec.dtype)
        self._players: list[Player] = []

    def evaluate(self, weights: Weights, seed: int, stream: Stream, *path: int) -> Evaluation:
        """Plays all the episodes in one go."""
        return next(filter(None, self.steps(weights, seed, stream, *path)))

    def steps(
        self, weights: Weights, seed: int, stream: Stream, *path: int
    ) -> Generator[Evaluation | None]:
        """Yields None after each call to an environment, and the result last."""
        started = time.perf_counter()
        rngs = (generator(seed, stream, *path, number) for number in self._numbers)
        episodes = [_Episode(rng, int(draw_seeds(rng, 1)[0])) for rng in rngs]
        self._agent.load(weights)
        with keeping_globals():  # in a serial run, training draws from them too
            yield from self._open([episode.seed for episode in episodes])
            yield from self._play(episodes[::-1])
        scores = [episode.score for episode in episodes]
        require_finite(np.array(scores), "reward", self._info.env.id)
        capped, steps = sum(e.capped for e in episodes), sum(e.steps for e in episodes)
        yield Evaluation(weights.version, scores, capped, steps, time.perf_counter() - started)

    def close(self) -> None:
        close_all(self._players)

    def _open(self, seeds: list[int]) -> Iterator[None]:
        config, seeds = self._info.eval_env, seeds[len(self._players) : self._count]
        with ExitStack() as stack:
            apart = seeds if needs_process(config) else ()
            begun = [stack.enter_context(start_isolated(config, seed)) for seed in apart]
            yield from waiting_for(begun, self._stuck_seconds)
            made = [env.opened() for env in begun] or (make_env(config, seed) for seed in seeds)
            stack.pop_all()
        for env in made:
            watched, row = self._wrap(env) if self._wrap else env, len(self._players)
            self._players.append(Player(watched, config, self._info.spec, self._frames, row))
            yield None

    def _play(self, waiting: list[_Episode]) -> Iterator[None]:
        config, players = self._info.eval, self._players
        starting, playing = dict[int, _Episode](), dict[int, _Episode]()
        while waiting or starting or playing:
            for slot, player in enumerate(players if waiting else ()):
                if waiting and slot not in playing and slot not in starting:
                    starting[slot] = waiting.pop()
                    player.begin_reset(starting[slot].seed)
            first = np.zeros(self._count, bool)
            for slot in list(starting):
                if not (apart := players[slot].isolated) or apart.ready(self._stuck_seconds):
                    playing[slot], first[slot] = starting.pop(slot), True
                    players[slot].reset(playing[slot].seed)
                    yield None
            if not playing:
                time.sleep(0.005)
                yield None
                continue
            actions = self._choose(first, playing)
            if players[0].isolated:
                for slot, action in actions.items():
                    players[slot].begin_step(action)
                begun = [env for slot in actions if (env := players[slot].isolated)]
                yield from waiting_for(begun, self._stuck_seconds)
            for slot, action in actions.items():
                episode, player = playing[slot], players[slot]
                _, terminated, truncated = player.step(action)
                episode.score += player.score
                episode.steps += 1
                limit = config.max_idle_steps
                idle = limit and episode.idles(self._frames[slot], player.score, limit)
                if terminated or truncated or idle or episode.steps == config.max_episode_steps:
                    playing.pop(slot).capped = not terminated
                    episode.seen.clear()
                yield None

    def _choose(self, first: Array, playing: dict[int, _Episode]) -> dict[int, int]:
        spec, epsilon, slots = self._info.spec, self._info.eval.epsilon, list(playing)
        require_finite(floats(spec, self._frames), "observation", self._info.env.id)
        # Timing decides which isolated ones are playing, and a batch's size can change rounding.
        rows = None if self._players[0].isolated else slots
        q = self._agent.step(self._frames, first, rows)
        q = q if rows else q[slots]
        if not np.isfinite(q).all():
            raise DivergedError("the evaluated policy's Q-values are not finite")
        barred = forbidden(spec, self._frames[slots]) if spec.masked else None
        actions = without(q, barred).argmax(1).tolist()
        for row, slot in enumerate(slots if epsilon else ()):
            own = None if barred is None else barred[[row]]
            actions[row] = int(epsilon_greedy(q[[row]], epsilon, playing[slot].rng, own)[0])
        return dict(zip(slots, actions, strict=True))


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

    with keeping_globals(), ExitStack() as stack:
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
