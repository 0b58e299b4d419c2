"""The run folder of a Q-table: evaluating it, keeping the best, and writing the status."""

import time
from typing import Any

import torch

from qfleet.capacity.host import refusing
from qfleet.monitoring.history import History
from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status
from qfleet.runs.trainer_id import TrainerId
from qfleet.user_code.lineage import Code, Lineage
from qfleet.user_code.trust import sealed
from qfleet_actors.envs import find_env
from qfleet_actors.evaluator import Evaluator
from qfleet_core.config_sections import EnvConfig, EvalConfig
from qfleet_core.networks import get_weights
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy, TableInfo
from qfleet_core.seeds import Stream
from qfleet_core.spec import Array, Spec
from qfleet_core.table import QTable

_EVALUATION_EPISODES = 100
_STAND_IN_LIMIT_STEPS = 1_000


def time_limit_steps(env: EnvConfig) -> int:
    """The environment's own limit, or a stand-in, so that every episode ends."""
    limit = env.kwargs.get("max_episode_steps") or find_env(env.id).max_episode_steps
    return limit if isinstance(limit, int) and limit > 0 else _STAND_IN_LIMIT_STEPS


class TableRun:
    def __init__(
        self, folder: RunFolder, env: EnvConfig, spec: Spec, bins: int | None, seed: int
    ) -> None:
        folder.require_empty()
        self._folder, self._seed, self._started = folder, seed, time.monotonic()
        protocol = EvalConfig(
            episodes=_EVALUATION_EPISODES, max_episode_steps=time_limit_steps(env)
        )
        self._info = PolicyInfo(
            env=env, spec=spec, network=TableInfo(bins=bins), eval=protocol, env_steps=0
        )
        self._info = sealed(self._info)
        self._evaluator = Evaluator(self._info)
        self._history = History(folder, epoch=1)
        self.table = QTable(spec, bins)
        self.status = Status(run=str(folder), env_id=env.id, device="cpu", trainer=TrainerId.own())
        with refusing(f"--out {folder} cannot be written"):
            self.report()
            Lineage(code=(Code.in_use(self._info),)).write(folder)

    def offer(self, q: Array, updates: int) -> bool:
        """Scores and saves `q` [cells, actions], and says whether it is the best so far.

        Every offer plays the same episodes, so that luck seldom ranks an older table higher.
        """
        self.table.q.copy_(torch.from_numpy(q))
        weights = get_weights(self.table, updates)
        result = self._evaluator.evaluate(weights, self._seed, Stream.TRAINING_EVALUATION)
        facts = {"env_steps": self.status.env_steps, "score": result.mean}
        policy = SavedPolicy(self._info.model_copy(update=facts), weights)
        self._folder.write_policy("latest", policy)
        best = self.status.eval_score is None or result.mean >= self.status.eval_score
        if best:
            self._folder.write_policy("best", policy)
        self.report(
            evaluations=self.status.evaluations + 1,
            eval_score=result.mean if best else self.status.eval_score,
            last_eval_score=result.mean,
            last_eval_capped=result.capped,
        )
        return best

    def close(self) -> None:
        self._evaluator.close()

    def report(self, **fields: Any) -> None:
        """Changes these fields of the status, and writes it."""
        fields.update(time=time.time(), train_seconds=time.monotonic() - self._started)
        self.status = self.status.model_copy(update=fields)
        self._folder.write_status(self.status)
        self._history.add(self.status)
        self._history.flush()
