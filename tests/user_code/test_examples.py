"""Each folder of examples/ does what it says."""

import subprocess
import sys
from pathlib import Path

import pytest

import qfleet

EXAMPLES = Path(__file__).parents[2] / "examples"
ONLY_ONNXRUNTIME = """
import runpy, sys
for name in ("qfleet", "qfleet_core", "qfleet_actors", "torch", "ray", "onnx", "onnxscript"):
    sys.modules[name] = None
runpy.run_path(sys.argv.pop(1))
"""


def train(example):
    config = EXAMPLES / example / "config.yaml"
    return qfleet.train(config, ["learner.threads=1"], out="run", serial=True, progress=False)


def test_the_courier_is_learned():
    assert train("own_environment").reason == "reached stop.score=0.85"
    assert qfleet.evaluate("run", episodes=100).mean >= 0.8


@pytest.mark.slow
def test_the_own_network_is_learned_exported_and_served_without_qfleet_or_torch():
    assert train("own_network").reason == "reached stop.score=195"
    qfleet.export("run", "cartpole.onnx")
    serve = EXAMPLES / "export_and_serve" / "serve.py"
    line = [sys.executable, "-c", ONLY_ONNXRUNTIME, serve, "cartpole.onnx"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr

    policy, env, total = qfleet.load_policy("run"), qfleet.make_env("run"), 0
    for seed in range(10):
        (observation, _), over = env.reset(seed=seed), False
        while not over:
            observation, _, terminated, truncated, _ = env.step(policy.act(observation))
            total, over = total + 1, terminated or truncated
    assert float(done.stdout.split()[-1]) == pytest.approx(total / 10, rel=0.1)
    assert total / 10 > 150
