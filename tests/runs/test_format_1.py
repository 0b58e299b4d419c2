"""Runs that format 1 wrote. Never write these fixtures again: later versions must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qfleet
from qfleet.fleets import serial
from qfleet.runs.folder import RunFolder

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
COMMANDS = json.loads((FIXTURES / "commands.json").read_text())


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


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_gives_the_scores_that_it_gave(name):
    assert qfleet.evaluate(FIXTURES / name).scores == pytest.approx(COMMANDS[name]["scores"])


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_that_began_a_run_resumes_it_with_the_runs_own_settings(name):
    shutil.copytree(FIXTURES / name, "run")
    source, *overrides = COMMANDS[name]["command"]
    before, steps = RunFolder("run").config(), COMMANDS[name]["env_steps"]
    options = {"out": "run", "serial": True, "progress": False}
    assert qfleet.train(source, overrides, **options).env_steps == steps
    status = qfleet.train(
        source, [*overrides, f"stop={{env_steps: {steps + 32}, score: null}}"], **options
    )
    assert status.updates > status.restored_updates == COMMANDS[name]["updates"]
    after = RunFolder("run").config()
    assert after.model_copy(update={"stop": before.stop}) == before
    assert (after.network.scale_values, after.network.standardise_observations) == (False, False)


def test_another_environments_preset_does_not_resume_a_run():
    shutil.copytree(FIXTURES / "by-preset", "run")
    with pytest.raises(qfleet.BadInputError, match=r"env\.id=Acrobot-v1 \(the run has CartPole"):
        qfleet.train("acrobot", out="run", serial=True)


def test_a_new_run_starts_from_the_weights_of_an_old_one():
    old = FIXTURES / "by-preset"
    qfleet.train("cartpole", ["stop.env_steps=16"], out="run", from_run=old, serial=True)
    ours, theirs = (qfleet.load_policy(run).q_values([0.1, 0, 0, 0]) for run in ("run", old))
    assert ours.tolist() == theirs.tolist()
