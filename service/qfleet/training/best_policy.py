"""When a run is evaluated, and which of its policies is the best."""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from qfleet.capacity.plan import Plan
from qfleet.fleets.protocol import Fleet, Task
from qfleet.runs.checkpoints import Progress
from qfleet_core.records import Evaluation, Weights
from qfleet_core.saved_policy import SavedPolicy
from qfleet_core.seeds import Stream

_SHARE = 0.05
"""Of a long run's effort, evaluation gets about this much."""
_SHARE_NEAR_GOAL = 0.25
"""Once the next one may well end the run."""
_NEAR = 0.6
"""Of the way from the lowest training score to `stop.score`. Such scores lag, and explore."""


class _Trial(NamedTuple):
    purpose: Literal["challenge", "rescore", "confirm"]
    policy: SavedPolicy


class BestPolicy:
    """All policies play the same episodes, so that none wins by an easier draw.

    The winner's score on those is still flattered by having been picked, so it ends by playing
    fresh ones. The very weights that are being evaluated are held, so that those are what is kept.
    """

    def __init__(
        self, plan: Plan, fleet: Fleet, progress: Progress, best: SavedPolicy | None
    ) -> None:
        self._plan, self._config, self._fleet, self.best = plan, plan.config.eval, fleet, best
        after_a_gap = progress.env_steps + self._config.every_env_steps
        self._next_env_steps = min(progress.next_evaluation_env_steps or after_a_gap, after_a_gap)
        self._compared_episodes = progress.compared_episodes if best else self._config.episodes
        self.count, self._last_score = progress.evaluations, progress.last_eval_score
        self._last_capped, self._effort = 0, 0.0
        self._lowest_train_score = math.inf
        self._fresh_score: float | None = None
        self._trials: list[_Trial] = []
        """The first is under way."""

    @property
    def busy(self) -> bool:
        return bool(self._trials)

    @property
    def best_score(self) -> float | None:
        return self.best.info.score if self.best else None

    @property
    def comparable_score(self) -> float | None:
        """The best score, unless it is still that of a resumed run's other episodes."""
        return self.best_score if self._compared_episodes == self._config.episodes else None

    def fields(self) -> dict[str, Any]:
        """Its part of a `Status` and of a `Progress`."""
        return {
            "evaluations": self.count,
            "eval_score": self.best_score,
            "fresh_score": self._fresh_score,
            "last_eval_score": self._last_score,
            "last_eval_capped": self._last_capped,
            "next_evaluation_env_steps": self._next_env_steps,
            "compared_episodes": self._compared_episodes,
        }

    def begin_if_due(self, env_steps: int, train_score: float | None) -> None:
        """`train_score` is the mean of the last few training episodes."""
        fleet = self._fleet
        share = _SHARE_NEAR_GOAL if self._nears_goal(train_score) else _SHARE
        due = env_steps >= self._next_env_steps and self._plan.evaluates_in_training
        affordable = self._effort <= fleet.free_evaluation + share * fleet.effort
        if due and affordable and not self.busy and fleet.ready and (weights := fleet.weights()):
            self.begin(weights, env_steps)

    def begin(self, weights: Weights, env_steps: int) -> None:
        """In place of any under way."""
        challenger = SavedPolicy(self._plan.policy_info(env_steps), weights)
        self._trials = [_Trial("challenge", challenger)]
        if self.best and self._compared_episodes != self._config.episodes:
            self._trials.insert(0, _Trial("rescore", self.best))
        self._next_env_steps = env_steps + self._config.every_env_steps
        self._play()

    def confirm(self) -> None:
        """Has the best policy play episodes that had no part in choosing it."""
        assert self.best is not None
        self._trials = [_Trial("confirm", self.best)]
        self._play()

    def judge(self, result: Evaluation) -> SavedPolicy | None:
        """The best policy, if it or its score has changed. A tie goes to the newer."""
        (purpose, policy), before = self._trials.pop(0), self.best
        self._effort += self._fleet.effort_of(result)
        scored = replace(policy, info=policy.info.model_copy(update={"score": result.mean}))
        if purpose == "confirm":
            self._fresh_score = result.mean
        elif purpose == "rescore":
            self.best, self._compared_episodes = scored, self._config.episodes
            self._play()
        else:
            self.count, self._last_score = self.count + 1, result.mean
            self._last_capped = result.capped
            if self.best_score is None or result.mean >= self.best_score:
                self.best = scored
        return None if self.best is before else self.best

    def _nears_goal(self, train_score: float | None) -> bool:
        if train_score is None or (goal := self._plan.config.stop.score) is None:
            return False
        lowest = self._lowest_train_score = min(self._lowest_train_score, train_score)
        return train_score >= min(goal, lowest + _NEAR * (goal - lowest))

    def _play(self) -> None:
        purpose, policy = self._trials[0]
        fresh, fixed = (Stream.FINAL_EVALUATION, self.count), (Stream.TRAINING_EVALUATION, 0)
        self._fleet.evaluate(Task(policy.weights, fresh if purpose == "confirm" else fixed))
