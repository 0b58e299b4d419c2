"""When a run is evaluated, and which of its policies is the best."""

from qfleet.checkpoints import Progress
from qfleet.fleet import Fleet
from qfleet.preflight import Plan
from qfleet_core.records import Evaluation, Weights
from qfleet_core.saved_policy import SavedPolicy


class Evaluations:
    """Holds the very weights that are being evaluated, so that those are what is kept."""

    def __init__(self, plan: Plan, progress: Progress, best: SavedPolicy | None) -> None:
        self._plan, self.best = plan, best
        after_a_gap = progress.env_steps + plan.config.eval.every_env_steps
        self.next_env_steps = min(progress.next_evaluation_env_steps or after_a_gap, after_a_gap)
        self._begun = progress.evaluations
        self._under_way: tuple[Weights, int] | None = None

    @property
    def busy(self) -> bool:
        return self._under_way is not None

    @property
    def best_score(self) -> float | None:
        return self.best.info.score if self.best else None

    def begin_if_due(self, fleet: Fleet, env_steps: int) -> None:
        due = (
            env_steps >= self.next_env_steps and not self.busy and self._plan.evaluates_in_training
        )
        if due and fleet.ready and fleet.evaluation_is_affordable and (weights := fleet.weights()):
            self.begin(fleet, weights, env_steps)

    def begin(self, fleet: Fleet, weights: Weights, env_steps: int) -> None:
        fleet.evaluate(weights, self._begun)
        self._under_way, self._begun = (weights, env_steps), self._begun + 1
        self.next_env_steps = env_steps + self._plan.config.eval.every_env_steps

    def judge(self, result: Evaluation) -> SavedPolicy | None:
        """The evaluated policy, if it is now the best. A tie goes to the newer."""
        assert self._under_way is not None
        (weights, env_steps), self._under_way = self._under_way, None
        if self.best_score is not None and result.mean < self.best_score:
            return None
        self.best = SavedPolicy(self._plan.policy_info(env_steps, result.mean), weights)
        return self.best
