"""The user's own network trains, resumes and exports, or is refused by name."""

import numpy as np
import pytest
import torch
from torch import nn

import qfleet
from qfleet.results.policies import read_policy
from quizzes import train


class Busy(nn.Module):
    """Dict input, BatchNorm, dropout, a frozen layer and a lazy one."""

    def __init__(self, shape, actions):
        super().__init__()
        assert shape == {"camera": (1, 5, 5), "more.pair.0": (2,), "more.pair.1": (2,)}
        self.frozen = nn.Conv2d(1, 2, 3).requires_grad_(False)
        nn.init.constant_(self.frozen.weight, 0.125)
        layers = [nn.LazyLinear(16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)]
        self.rest = nn.Sequential(*layers, nn.Linear(16, actions))

    def forward(self, x):
        seen = self.frozen(x["camera"])
        return self.rest(torch.cat([seen.view(seen.shape[0], -1), x["more.pair.1"]], 1))


BUSY = {"network.kind": f"{__name__}:Busy", "learner.target_period_updates": 10}


def tensors(run):
    return read_policy(run, "latest")[0].weights.tensors()


@pytest.mark.slow
def test_an_own_network_learns_resumes_and_exports():
    train(BUSY, {"stop.env_steps": 300}, form="dict")
    status = train(BUSY, {"stop.env_steps": 600}, form="dict")
    assert 0 < status.restored_updates < status.updates
    assert qfleet.evaluate("run", episodes=30).mean == 1
    assert (tensors("run")["own.frozen.weight"] == 0.125).all()
    assert tensors("run")["own.rest.1.num_batches_tracked"] == status.updates
    assert qfleet.export("run", "own.onnx").largest_difference < 1e-4


@pytest.mark.slow
def test_dropout_leaves_a_serial_run_repeatable():
    for run in "ab":
        train(BUSY, {"stop.env_steps": 128}, form="dict", out=run)
        torch.rand(3)
    np.testing.assert_equal(tensors("a"), tensors("b"))


def faulty(shape, actions, fault):
    network = nn.Linear(shape[0], actions + (fault == "width"))
    if fault == "double":
        network.register_buffer("mean", torch.zeros(1, dtype=torch.float64))
    elif fault == "big":
        network.register_buffer("hashes", torch.tensor([2**24 + 1]))
    elif fault == "unsaved":
        offset = torch.randn(1)
        network.register_forward_hook(lambda _module, _inputs, q: q + offset)
    elif fault == "raises":
        raise ZeroDivisionError("a bug")
    return [network] if fault == "list" else network.requires_grad_(fault != "frozen")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("width", r"shape \(1, 3\), and returned torch.float32 \(1, 4\)"),
        ("double", "has mean as torch.float64"),
        ("big", "in hashes"),
        ("unsaved", "other Q-values when its weights are copied"),
        ("raises", r"ZeroDivisionError: a bug \(.*test_own_network.py, line"),
        ("list", "should make a torch.nn.Module"),
        ("frozen", "no parameter to train"),
    ],
)
def test_a_network_that_cannot_work_is_refused_before_launch(fault, message, tmp_path):
    with pytest.raises(qfleet.BadInputError, match=message):
        train({"network": {"kind": f"{__name__}:faulty", "kwargs": {"fault": fault}}})
    assert not (tmp_path / "run").exists()
