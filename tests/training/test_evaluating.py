"""When evaluation is prompted, and when it gives an episode up."""

import numpy as np
import pytest

import qfleet
from qfleet.fleets.serial import SerialFleet
from worlds import World, world

BASE = {"actors.envs_per_actor": 4, "network.hidden": [4], "metrics.port": None}


@world
class Stalling(World):
    """Shows something new for 20 steps, and then goes round three frames. Step `pays` pays."""

    def __init__(self, pays=()):
        super().__init__(limit=100)
        self.pays = pays

    def play(self, action):
        return float(self.steps in self.pays), False

    def observe(self):
        return np.array([min(self.steps, 18 + self.steps % 3) / 100], np.float32)


@pytest.mark.parametrize(
    ("limit", "pays", "score"),
    [(None, [90], 1), (10, [30], 1), (10, [31], 0), (10, [30, 42], 2), (10, [30, 43], 1)],
)
def test_an_episode_is_cut_off_once_nothing_is_new_or_paid_for_so_long(limit, pays, score):
    env = {"id": f"{__name__}:Stalling-v0", "kwargs": {"pays": pays}}
    config = BASE | {"env": env, "eval": {"episodes": 1, "max_idle_steps": limit}}
    status = qfleet.train(config, {"stop.env_steps": 4}, serial=True, progress=False)
    scores = qfleet.evaluate(status.run, episodes=2)
    assert (status.fresh_score, scores.scores) == (score, [score, score])
    assert scores.protocol["max_idle_steps"] == limit


@world
class Improving(World):
    """An instance's first ten episodes score 0, and the rest 9."""

    episodes = 0

    def begin(self):
        self.episodes += 1

    def play(self, action):
        return 9.0 * (self.steps == 1 and self.episodes > 10), False


def test_training_scores_near_the_goal_buy_more_evaluations(monkeypatch):
    def evaluations(goal):
        config = BASE | {"env.id": f"{__name__}:Improving-v0", "replay.warmup_transitions": 5000}
        config |= {"eval": {"episodes": 20, "every_env_steps": 1}}
        stop = {"stop": {"env_steps": 4000, "score": goal}}
        return qfleet.train(config, stop, serial=True, progress=False).evaluations

    monkeypatch.setattr(SerialFleet, "free_evaluation", 0)
    # Each costs 100 steps, so 5% pays for two and 25% for ten. The last is played in any case.
    assert (evaluations(None), evaluations(16), evaluations(14)) == (3, 3, 11)
