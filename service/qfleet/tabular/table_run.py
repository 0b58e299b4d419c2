"""Handing a table to a trainer: Q-learning to run or resume, or a planner's answer to save."""

from functools import partial

import numpy as np

from qfleet.capacity.plan import Plan
from qfleet.results.policies import stored_policy
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status
from qfleet.runs.table_settings import FILE, TableSettings
from qfleet.tabular.q_learning import TableFleet, checked_bins, time_limit_steps
from qfleet.training import resume
from qfleet.training.trainer import Job, Trainer
from qfleet_actors.probe import probe
from qfleet_core.config import Config
from qfleet_core.records import LearnerState
from qfleet_core.spec import Array, Spec
from qfleet_core.table import QTable
from qfleet_learner.planning import Solution

_DEFAULT_EPISODES = {"discrete": 10_000, "binned": 2_000}
_EVALUATION = {"episodes": 100, "every_env_steps": 1}
_CHECKPOINT_SECONDS = 2.0
_ENTRIES_PER_EXTRA_SECOND = 300_000
"""A larger table takes longer to write, so it is written less often: the largest once a minute."""


def learn(
    folder: RunFolder, asked: TableSettings, progress: bool
) -> tuple[Status, Array, list[float]]:
    """The last status, the best table [cells, actions], and the score of each episode so far."""
    with Trainer(folder, progress) as trainer:
        with trainer.refusing():
            spec = probe(asked.env, chunk_frames=2, serial=True).spec
            bins = checked_bins(asked.env, spec, asked.bins)
            holds_work = resume.holds_work(folder, table=True)
            saved = folder.model(FILE, TableSettings) if holds_work else None
            usual = saved.episodes if saved else _DEFAULT_EPISODES["binned" if bins else "discrete"]
            asked = asked.model_copy(update={"episodes": asked.episodes or usual, "bins": bins})
            if saved:
                found = resume.differences(saved, asked).items()
                resume.refuse_changes(folder, {k: pair for k, pair in found if k != "episodes"})
            job = _job(asked, spec, None, resuming=saved is not None)
        status = resume.last_status(folder) if saved else None
        if status and status.state == "finished" and status.episodes >= asked.episodes:
            trainer.say(f"{folder} has already finished. To train on, raise --episodes.")
        else:
            status = trainer.run(job)
    q = stored_policy(str(folder), "best", None)[0].weights.tensors()["q"].astype(float)
    checkpoints = Checkpoints(folder, status.epoch, job.settings.checkpoint.keep, lambda _: None)
    state = checkpoints.learner(checkpoints.open())
    return status, q, state.tensors["scores"].tolist() if state else []


def save(folder: RunFolder, asked: TableSettings, spec: Spec, found: Solution) -> Status:
    """A planner's table is a run with no episode left to play."""
    # A saved policy takes its largest Q-value, so the planner's choice among ties must be that.
    q = found.q.astype(np.float32)
    q[np.arange(len(q)), found.policy] = np.nextafter(q.max(1), np.float32(np.inf))
    start = LearnerState(found.iterations, {"q": q, "visits": np.array(1)})
    folder.require_empty()
    with Trainer(folder, progress=False) as trainer:
        return trainer.run(_job(asked, spec, start, resuming=False))


def _job(asked: TableSettings, spec: Spec, start: LearnerState | None, resuming: bool) -> Job:
    entries = QTable(spec, asked.bins).q.numel()
    settings = {
        "seed": asked.seed,
        "env": asked.env,
        "replay": {"enabled": False},
        "learner": {"batch_size": 1},
        "eval": _EVALUATION | {"max_episode_steps": time_limit_steps(asked.env)},
        "checkpoint": {"every_seconds": _CHECKPOINT_SECONDS + entries / _ENTRIES_PER_EXTRA_SECOND},
        "metrics": {"port": None},
    }
    config = Config.model_validate(settings)
    plan = Plan(config, spec, replay_budget_bytes=0, cores=1, table=asked).sealed()
    return Job(plan, partial(TableFleet, start=start), config, config if resuming else None)
