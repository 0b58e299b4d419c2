"""Runs that format 1 wrote. Never write these fixtures again: later versions must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qfleet
from qfleet import serial
from qfleet.run_folder import RunFolder

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["policies"])
def test_a_policy_gives_the_q_values_that_it_gave(name):
    case = EXPECTED["policies"][name]
    observation = np.array(case["observation"], case["dtype"])
    q = qfleet.load_policy(FIXTURES / name).q_values(observation)
    np.testing.assert_allclose(q, case["q_values"], rtol=1e-4, atol=1e-5)


def test_a_checkpoint_is_restored_whole_and_trains_on(monkeypatch):
    shutil.copytree(FIXTURES / "cartpole", "run")
    saved, restored = EXPECTED["checkpoint"], {}

    class Watched(serial.SerialFleet):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            step, shards = self.learner.step, self.shards
            sums = {"online": step.online_flat, "target": step.target_flat}
            sums |= {"mean": step.optimiser.mean, "variance": step.optimiser.variance}
            restored.update({name: float(flat.abs().sum()) for name, flat in sums.items()})
            restored["priorities"] = sum(shard.mass for shard in shards)
            restored["transitions"] = sum(len(shard.store.keys) for shard in shards)

    monkeypatch.setattr(serial, "SerialFleet", Watched)
    status = qfleet.train("run/config.yaml", ["stop.env_steps=464"], out="run", serial=True)
    assert restored == pytest.approx(saved["sums"], rel=1e-5)
    assert status.restored_updates == saved["updates"]
    assert status.updates == saved["updates"] + 64 * 4 // 32
    assert {400, 464} <= {row["env_steps"] for row in RunFolder("run").history()}
