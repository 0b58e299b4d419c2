"""What can differ on a GPU. These need neither Ray nor Redis."""

import numpy as np
import pytest
import torch

import qfleet
from acting import packets, set_up, started_actor
from qfleet_learner.feed import Batch, Feed
from qfleet_learner.learner import Learner
from storing import Path, audit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.mark.parametrize("slots", [0, 5, 500])
def test_stacks_gathered_on_the_gpu_are_what_the_actor_saw(slots):
    settings = {"env.frame_stack": 4, "learner.n_step": 3, "learner.gamma": 0.9}
    config, spec = set_up("worlds:Counter-v0", settings | {"replay.warmup_transitions": 0})
    path, audited = Path(config, spec, slots), 0
    path.feed = Feed(config, spec, slots, torch.device("cuda"))
    with started_actor(config, spec) as actor:
        for packet in packets(actor, 300):
            path.insert(packet)
            for batch in path.batches():
                audit(Batch(*(tensor.cpu() for tensor in batch[:-1]), None), [1, 3, 7], 3, 0.9)
                audited += 1
    assert audited > 20


def test_updates_on_the_gpu_match_those_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    settings = {"env.frame_stack": 2, "replay.warmup_transitions": 0, "replay.prioritised": True}
    settings |= {"network": {"kind": "cnn", "convolutions": [[8, 3, 1]], "hidden": [16]}}
    settings |= {"learner.adam_epsilon": 1e-3, "learner.precision": "float32"}
    results = []
    for device in ("cpu", "cuda"):
        config, spec = set_up("worlds:Drift-v0", settings | {"learner.device": device})
        learner, path = Learner(config, spec), Path(config, spec, 0)
        path.feed, first = learner.feed, learner.weights()
        acting, _ = set_up("worlds:Drift-v0", {"env.frame_stack": 2})
        with started_actor(acting, spec) as actor:
            for packet in packets(actor, 200):
                path.insert(packet)
                while path.gate.may_draw:
                    list(learner.train(path.draw()))
        results.append(learner.weights().flat - first.flat)
    assert np.linalg.norm(results[1] - results[0]) < 0.05 * np.linalg.norm(results[0])


def test_a_run_moves_between_gpu_and_cpu_and_learns():
    def train(device, steps):
        settings = {"learner.device": device, "actors.device": device, "stop.env_steps": steps}
        return qfleet.train("cartpole", settings, out="run", serial=True, progress=False)

    first, second, last = train("cuda", 2000), train("cpu", 3000), train("cuda", 200_000)
    assert (first.device, second.restored_updates) == ("cuda", first.updates)
    assert last.eval_score >= 475
