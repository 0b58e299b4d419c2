"""Tabular Q-learning: the actors' rollout and exploration, joined to the learner's table."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from qfleet.monitoring.terminal import Display
from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status
from qfleet.tabular.table_run import TableRun, time_limit_steps
from qfleet.training.interrupts import Interrupts
from qfleet_actors.exploration import boltzmann, epsilon_greedy
from qfleet_actors.probe import probe
from qfleet_actors.returns import n_step_returns
from qfleet_actors.rollout import Rollout, make_envs
from qfleet_core.config import Config
from qfleet_core.config_sections import EnvConfig
from qfleet_core.config_values import Schedule
from qfleet_core.errors import BadInputError
from qfleet_core.seeds import Stream, draw_seeds, generator, keeping_globals
from qfleet_core.spec import Array, Spec
from qfleet_core.table import QTable
from qfleet_learner.tabular import TableLearner, bin_edges, hopeful_value

_DEFAULT_BINS = 8
_MAX_ENTRIES = 2**24
_ENVS = 16
_SURVEY_STEPS = 128
_EVALUATIONS = 10


@dataclass(frozen=True)
class Learned:
    q: Array
    """[cells, actions] The best evaluated table."""
    updates: int
    scores: list[float]
    """Of the training episodes, in the order in which they ended."""
    status: Status


class _Episodes:
    """Plays a fixed number of episodes, several at once, and learns from every step."""

    def __init__(
        self,
        rollout: Rollout,
        table: QTable,
        learner: TableLearner,
        gamma: float,
        count: int,
        temperature: Schedule | None,
        rng: np.random.Generator,
    ) -> None:
        self._rollout, self._table, self._learner, self._rng = rollout, table, learner, rng
        self._gamma, self._count, self._temperature = gamma, count, temperature
        self._numbers = np.arange(len(rollout.stacks))
        self._cells = self._observe()
        self.scores: list[float] = []

    def step(self) -> None:
        q = self._learner.q[self._cells]
        if self._temperature is None:
            actions = epsilon_greedy(q, 1 / np.sqrt(self._numbers + 1), self._rng)
        else:
            actions = boltzmann(q, self._temperature.at(len(self.scores)), self._rng)
        step = self._rollout.step(actions)
        cells, self._cells = self._cells, self._observe()
        rewards, discounts, _ = n_step_returns(
            step.rewards[None], step.terminal[None], step.last[None], self._gamma, 1
        )
        wanted = self._numbers < self._count
        transitions = (cells, actions, rewards[0], discounts[0], self._cells)
        self._learner.update(*(field[wanted & step.real] for field in transitions))
        for env, score in zip(np.flatnonzero(step.last), self._rollout.take_scores(), strict=True):
            if wanted[env]:
                self.scores.append(score)
                self._numbers[env] = self._numbers.max() + 1

    def progress(self) -> dict[str, Any]:
        """The fields of a status."""
        done, updates, temperature = len(self.scores), self._learner.updates, self._temperature
        return {
            "episodes": done,
            "progress": done / self._count,
            "env_steps": updates,
            "updates": updates,
            "samples": updates,
            "train_score": fmean(self.scores[-100:]) if done else None,
            "exploration": temperature.at(done) if temperature else 1 / math.sqrt(done + 1),
        }

    def _observe(self) -> Array:
        return self._table.cells(torch.from_numpy(self._rollout.stacks)).numpy()


@keeping_globals()
def learn(
    config: Config,
    space: spaces.Space[Any],
    episodes: int,
    bins: int | None,
    temperature: Schedule | None,
    folder: RunFolder,
    progress: bool,
) -> Learned:
    """Explores with ε = 1/√(episode + 1), or by Boltzmann with a temperature over episodes."""
    env, gamma = config.env, config.learner.gamma
    spec = probe(env, chunk_frames=2, serial=True).spec
    if spec.habits.alone:
        raise BadInputError(
            f"Only one instance of {env.id} can exist at a time, and a table learns from several. "
            f"Instead, train a network: qfleet train {env.id}"
        )
    bins = _checked_bins(env, spec, bins)
    rng = generator(config.seed, Stream.ACTOR)
    seen, mean_reward = _survey(env, spec, rng)
    run = TableRun(folder, env, spec, bins, config.seed)
    if bins is not None:
        assert isinstance(space, spaces.Box)
        low, high = (bound.ravel().astype(float) for bound in (space.low, space.high))
        run.table.edges.copy_(torch.from_numpy(bin_edges(low, high, seen, bins)))
    start = hopeful_value(mean_reward, gamma, time_limit_steps(env))
    learner = TableLearner(len(run.table.q), spec.actions, start)

    with Interrupts() as interrupts, ExitStack() as stack:
        stack.callback(run.close)
        rollout = stack.enter_context(closing(_rollout(env, spec, min(_ENVS, episodes), rng)))
        display = stack.enter_context(closing(Display())) if progress else None
        play = _Episodes(rollout, run.table, learner, gamma, episodes, temperature, rng)

        def show(**fields: Any) -> None:
            rate = learner.updates / max(run.status.train_seconds, 1)
            fields.update(env_steps_per_second=rate, samples_per_second=rate)
            run.report(**play.progress(), **fields)
            if display:
                display.show(run.status)

        interrupts.hold()
        show(state="running")
        try:
            for due in np.unique(np.ceil(np.linspace(0, episodes, _EVALUATIONS + 1)[1:])):
                while len(play.scores) < due and not interrupts.received:
                    play.step()
                    if time.time() > run.status.time + 1:
                        show()
                show()
                if run.offer(q := learner.learned(), learner.updates):
                    best = q
                if interrupts.received:
                    break
        except BaseException as error:
            show(state="failed", reason=str(error))
            raise
        if interrupts.received:
            show(state="stopped", reason=f"interrupted by {interrupts.received.name}")
        else:
            show(state="finished", reason=f"played {episodes:,} episodes")
    return Learned(best, learner.updates, play.scores, run.status)


def _checked_bins(env: EnvConfig, spec: Spec, bins: int | None) -> int | None:
    limit = f"more than the {_MAX_ENTRIES:,} entries that a table may have"
    network = f"train a network: qfleet train {env.id}"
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


def _survey(env: EnvConfig, spec: Spec, rng: np.random.Generator) -> tuple[Array, float]:
    """The observations [N, dimensions] and the mean reward of a little random play."""
    seen, rewards = [], []
    with closing(_rollout(env, spec, _ENVS, rng)) as rollout:
        for _ in range(_SURVEY_STEPS):
            step = rollout.step(rng.integers(spec.actions, size=_ENVS))
            seen.append(rollout.stacks.reshape(_ENVS, -1).astype(float))
            rewards.append(step.rewards[step.real])
    return np.concatenate(seen), float(np.concatenate(rewards).mean())
