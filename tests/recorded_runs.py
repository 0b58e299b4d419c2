"""Run folders written from given numbers, without training."""

import time

from qfleet.monitoring.history import History
from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status
from qfleet_core import config_text
from qfleet_core.config import Config


def status_at(step, env_id="CartPole-v1", **fields):
    """The status after `step` thousand env steps and as many tens of seconds."""
    counters = {"env_steps": 1000 * step, "train_seconds": 10.0 * step, "time": time.time()}
    return Status(**{"run": "", "env_id": env_id, "state": "running", **counters, **fields})


def record_run(location, scores, env_id="CartPole-v1", config=None, state="finished", reason=None):
    """One evaluation for each score, and a row without one after each."""
    folder = RunFolder(location)
    settings = Config.model_validate(config_text.merge({"env": {"id": env_id}}, config or {}))
    folder.write("config.yaml", config_text.dump(settings).encode())
    history, status = History(folder, epoch=1), status_at(0, env_id)
    for count, score in enumerate(scores, 1):
        for step in (2 * count - 1, 2 * count):
            status = status_at(
                step,
                env_id,
                evaluations=count,
                last_eval_score=score,
                eval_score=max(scores[:count]),
                train_score=score / 2,
                env_steps_per_second=100.0,
            )
            history.add(status)
    history.flush()
    folder.write_status(status.model_copy(update={"state": state, "reason": reason}))
    return folder
