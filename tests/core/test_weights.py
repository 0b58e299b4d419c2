"""What actors are sent gives the learner's values, in fewer bytes and with less arithmetic."""

import pickle
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.nn.utils.parametrize import is_parametrized

from acting import packets, set_up
from qfleet.capacity.plan import check_env
from qfleet.settings.sources import load_config
from qfleet_actors import actor
from qfleet_core import layers
from qfleet_core.agent import Agent
from qfleet_core.config_sections import NetworkConfig
from qfleet_core.networks import QNetwork
from qfleet_core.spec import Spec
from qfleet_core.weights import get_weights
from qfleet_learner.learner import Learner

SPEC = Spec((84, 84), "uint8", 4, 6, scale=1 / 255)
STACKS = np.random.default_rng(0).integers(256, size=(3, *SPEC.stack_shape), dtype=np.uint8)


def agents_q(network, weights, dtype):
    agent = Agent(network, SPEC, len(STACKS), dtype=dtype)
    agent.load(weights)
    return agent.fork(STACKS[:, :-1]).step(STACKS[:, -1], np.zeros(len(STACKS), bool))


def learner_in(dtype, preset):
    config = load_config(preset, {"learner.device": "cpu", "learner.cache_gb": 0})
    learner = Learner(config, SPEC)
    learner.step.compute_in(dtype)
    return config, learner


@pytest.mark.parametrize("preset", ["apex", "atari", "btr"])
def test_smaller_weights_change_nothing_for_an_actor_in_bfloat16(preset):
    config, learner = learner_in(torch.bfloat16, preset)
    exact = learner.weights()
    smaller = pickle.loads(pickle.dumps(learner.for_actors(exact)))
    assert len(pickle.dumps(smaller)) < {"apex": 0.51}.get(preset, 0.9) * exact.flat.nbytes
    found, wanted = (agents_q(config.network, w, torch.bfloat16) for w in (smaller, exact))
    assert np.array_equal(found, wanted)
    found, wanted = (agents_q(config.network, w, torch.float32) for w in (smaller, exact))
    assert 0 < np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)


def test_a_learner_in_float32_sends_its_weights_as_they_are():
    _, learner = learner_in(torch.float32, "apex")
    weights = learner.weights()
    assert learner.for_actors(weights) is weights


def test_spectral_norm_is_folded_in_as_weights_load():
    config = NetworkConfig(kind="impala", impala_width=1, spectral_norm=True, hidden=(8,))
    network = QNetwork(config, SPEC)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.mul_(3)
        wanted = network.eval()(torch.from_numpy(STACKS))
    found = agents_q(config, get_weights(network, 0), torch.float32)
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    assert any(map(is_parametrized, network.modules()))
    assert not any(map(is_parametrized, Agent(config, SPEC, 1).network.modules()))


def priorities_sent(config, spec, dtype, monkeypatch):
    monkeypatch.setattr(actor, "acting_dtype", lambda _: dtype)
    with closing(actor.Actor(config, spec, 0, ())) as acting:
        acting.load(Learner(config, spec).weights())
        return np.concatenate([packet.priorities for packet in packets(acting, 40)])


@pytest.mark.parametrize(
    "fault", [torch.nan, -1.0, 0.0, torch.ones(7, 7, 7)], ids=["NaN", "negated", "zero", "raises"]
)
def test_an_actor_gives_up_a_faulty_bfloat16(fault, monkeypatch):
    settings = {"network": {"kind": "cnn", "convolutions": [[8, 3, 1]], "hidden": [16]}}
    settings |= {"replay.prioritised": True, "learner.device": "cpu"}
    config, spec = set_up("worlds:Drift-v0", settings)
    wanted, forward = priorities_sent(config, spec, torch.float32, monkeypatch), layers.Conv.forward

    def broken(self, x):
        return forward(self, x) * (fault if x.dtype == torch.bfloat16 else 1)

    monkeypatch.setattr(layers.Conv, "forward", broken)
    assert np.array_equal(priorities_sent(config, spec, torch.bfloat16, monkeypatch), wanted)


@pytest.mark.parametrize("preset", ["apex", "atari", "pong"])
def test_an_actor_keeps_a_sound_bfloat16(preset, monkeypatch):
    settings = {"actors.envs_per_actor": 2, "learner.device": "cpu", "learner.cache_gb": 0}
    config = load_config(preset, settings)
    spec = check_env(config).spec
    halved, plain = (
        priorities_sent(config, spec, dtype, monkeypatch)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert not np.array_equal(halved, plain)
