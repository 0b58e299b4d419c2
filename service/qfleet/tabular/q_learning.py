"""Tabular Q-learning as a fleet: the actors' rollout and exploration, and the learner's table."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import cast

import numpy as np
import torch
from gymnasium import spaces

from qfleet.capacity.plan import Plan
from qfleet.fleets.in_process import InProcess
from qfleet.fleets.origin import Origin
from qfleet.fleets.protocol import Report, Snapshot, Task
from qfleet.runs.table_settings import TableSettings
from qfleet_actors.envs import find_env, open_env
from qfleet_actors.exploration import boltzmann, epsilon_greedy
from qfleet_actors.returns import n_step_returns
from qfleet_actors.rollout import Rollout, make_envs
from qfleet_core import records
from qfleet_core.config_sections import EnvConfig
from qfleet_core.errors import BadInputError
from qfleet_core.records import LearnerState, Weights
from qfleet_core.seeds import Stream, draw_seeds, generator
from qfleet_core.spec import Array, Spec
from qfleet_core.table import QTable
from qfleet_core.weights import get_weights
from qfleet_learner.tabular import TableLearner, bin_edges, hopeful_value

_DEFAULT_BINS = 8
_MAX_ENTRIES = 2**24
_ENVS = 16
_SURVEY_STEPS = 128
_STAND_IN_LIMIT_STEPS = 1_000
_EVALUATIONS = 10
_STEPS_PER_TURN = 256


class TableFleet(InProcess):
    """Plays a fixed number of episodes, several at once, and learns from every step.

    It explores with ε = 1/√(episode + 1), or by Boltzmann with a temperature over the episodes.
    Those under way are no part of a checkpoint, and a resume begins them again.
    """

    effort, free_evaluation = 0.0, -math.inf
    """Each tenth of the episodes affords one evaluation, so that timing decides nothing."""

    def __init__(self, plan: Plan, origin: Origin, start: LearnerState | None) -> None:
        super().__init__(plan, self._turns(), ["actor"])
        asked = cast(TableSettings, plan.table)
        self._asked, self._table = asked, QTable(plan.spec, asked.bins)
        state = origin.saver.checkpoints.learner(origin.manifest) or start
        self._rng = generator(asked.seed, Stream.ACTOR, *([state.updates] if state else []))
        state = state or _first_state(asked, plan.spec, self._rng)
        self._learner = TableLearner(len(self._table.q), plan.spec.actions, 0.0)
        self._learner.restore(state)
        if asked.bins:
            self._table.edges.copy_(torch.tensor(state.tensors["edges"]))
        self._scores: list[float] = state.tensors.get("scores", np.zeros(0)).tolist()
        # A checkpoint between two reports holds episodes that the supervisor has yet to count.
        self._reported, played = origin.progress.episodes, len(self._scores)
        self._numbers = np.arange(played, min(asked.episodes, played + _ENVS))
        """Of the episode that each environment plays."""
        self.exhausted, self._open = played >= asked.episodes, ExitStack()
        self._open.callback(self._evaluator.close)
        if not self.exhausted:
            rollout = _rollout(asked.env, plan.spec, len(self._numbers), self._rng)
            self._rollout = self._open.enter_context(closing(rollout))
            self._cells = self._observe()

    def close(self) -> None:
        self._open.close()

    def weights(self) -> Weights:
        self._table.q.copy_(torch.from_numpy(self._learner.learned()))
        return get_weights(self._table, self._learner.updates)

    def evaluate(self, task: Task) -> None:
        self.free_evaluation = -math.inf
        super().evaluate(task)

    def snapshot(self, saved_keys: Sequence[int] | None) -> Snapshot:
        state, edges = self._learner.state(), self._table.edges if self._asked.bins else ()
        state.tensors.update(scores=np.array(self._scores), edges=np.asarray(edges))
        return Snapshot(lambda: state)

    def _turns(self) -> Iterator[bool]:
        for count in itertools.takewhile(lambda _: not self.exhausted, itertools.count(1)):
            self._step(self._rollout)
            self.exhausted = len(self._scores) >= self._asked.episodes
            yield self.free_evaluation > 0 or count % _STEPS_PER_TURN == 0

    def _step(self, rollout: Rollout) -> None:
        q = self._learner.q[self._cells]
        if self._asked.temperature:
            actions = boltzmann(q, self._exploration(), self._rng)
        else:
            actions = epsilon_greedy(q, 1 / np.sqrt(self._numbers + 1), self._rng)
        step = rollout.step(actions)
        cells, self._cells = self._cells, self._observe()
        rewards, discounts, _ = n_step_returns(
            step.rewards[None], step.terminal[None], step.last[None], self._asked.gamma, 1
        )
        wanted = self._numbers < self._asked.episodes
        transitions = (cells, actions, rewards[0], discounts[0], self._cells)
        self._learner.update(*(field[wanted & step.real] for field in transitions))
        for env, score in zip(np.flatnonzero(step.last), rollout.take_scores(), strict=True):
            if wanted[env]:
                self._scores.append(score)
                self._numbers[env] = self._numbers.max() + 1
                if len(self._scores) * _EVALUATIONS % self._asked.episodes < _EVALUATIONS:
                    self.free_evaluation = math.inf

    def _exploration(self) -> float:
        if not self._asked.temperature:
            return 1 / math.sqrt(len(self._scores) + 1)
        first, last = self._asked.temperature
        return first + (last - first) * min(1.0, len(self._scores) / self._asked.episodes)

    def _observe(self) -> Array:
        return self._table.cells(torch.from_numpy(self._rollout.frames[:, None])).numpy()

    def _reports(self) -> list[Report]:
        scores, self._reported = self._scores[self._reported :], len(self._scores)
        updates = self._learner.updates
        steps = updates if self._asked.episodes else 0  # a planner's table took none
        return [
            *([records.ActorReport(0, scores, self._exploration(), 0.0)] if steps else []),
            records.GateReport(steps, weight_lag_updates=0, sampler_state=None),
            records.LearnerReport(updates, steps, "cpu", None, cache_bytes=0, busy_seconds=0.0),
        ]


def time_limit_steps(env: EnvConfig) -> int:
    """The environment's own limit, or a stand-in, so that every episode ends."""
    limit = env.kwargs.get("max_episode_steps") or find_env(env.id).max_episode_steps
    return limit if isinstance(limit, int) and limit > 0 else _STAND_IN_LIMIT_STEPS


def checked_bins(env: EnvConfig, spec: Spec, bins: int | None) -> int | None:
    """Refuses an environment that a table cannot learn."""
    limit = f"more than the {_MAX_ENTRIES:,} entries that a table may have"
    network = f"train a network: qfleet train {env.id}"
    if spec.habits.alone:
        raise BadInputError(
            f"Only one instance of {env.id} can exist at a time, and a table learns from several. "
            f"Instead, {network}"
        )
    if spec.categories:
        if bins is not None:
            raise BadInputError(f"bins={bins} would have no effect: {env.id} has discrete states.")
        if math.prod(count for _, count in spec.categories) * spec.actions > _MAX_ENTRIES:
            raise BadInputError(f"{env.id} needs {limit}. Instead, {network}")
        return None
    if spec.packed:
        raise BadInputError(
            f"A table needs one Box, or else only Discrete and MultiDiscrete observations, and "
            f"{env.id} has {spec}. Instead, {network}"
        )
    bins, dimensions = bins or _DEFAULT_BINS, math.prod(spec.frame_shape)
    most = int((_MAX_ENTRIES / spec.actions) ** (1 / dimensions) + 1e-9)
    if bins > most:
        fix = f"Use bins={most} or fewer, or" if most >= 2 else "Instead,"
        raise BadInputError(
            f"bins={bins} in each of the {dimensions:,} dimensions of {env.id} makes {limit}. "
            f"{fix} {network}"
        )
    return bins


def _rollout(env: EnvConfig, spec: Spec, count: int, rng: np.random.Generator) -> Rollout:
    limited = env.with_kwargs({"max_episode_steps": time_limit_steps(env)})
    seeds = draw_seeds(rng, count)
    return Rollout(make_envs(limited, spec, seeds), env, spec, seeds)


def _first_state(asked: TableSettings, spec: Spec, rng: np.random.Generator) -> LearnerState:
    """The first values and the bins' edges, from a little random play."""
    seen, rewards = [], []
    with closing(_rollout(asked.env, spec, _ENVS, rng)) as rollout:
        for _ in range(_SURVEY_STEPS):
            step = rollout.step(rng.integers(spec.actions, size=_ENVS))
            seen.append(rollout.frames.reshape(_ENVS, -1).astype(float))
            rewards.append(step.rewards[step.real])
    mean_reward = float(np.concatenate(rewards).mean())
    start = hopeful_value(mean_reward, asked.gamma, time_limit_steps(asked.env))
    tensors = {"q": np.array(start), "visits": np.array(0)}
    if asked.bins:
        with open_env(asked.env) as world:
            space = world.observation_space
        assert isinstance(space, spaces.Box)
        low, high = (bound.ravel().astype(float) for bound in (space.low, space.high))
        tensors["edges"] = bin_edges(low, high, np.concatenate(seen), asked.bins)
    return LearnerState(0, tensors)
