"""A run that format 2 wrote. Never write this fixture again: later versions must open it."""

import json
import shutil
from pathlib import Path

import numpy as np

import qfleet

FIXTURES = Path(__file__).parents[1] / "fixtures/format-2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def test_a_run_gives_the_q_values_that_it_gave_and_resumes_by_its_command():
    shutil.copytree(FIXTURES / "by-id", "run")
    q = qfleet.load_policy("run").q_values(EXPECTED["observation"])
    np.testing.assert_allclose(q, EXPECTED["q_values"], rtol=1e-4)
    source, *overrides = EXPECTED["command"]
    status = qfleet.train(source, [*overrides, "stop.env_steps=1132"], out="run", serial=True)
    assert status.updates > status.restored_updates == EXPECTED["updates"]
