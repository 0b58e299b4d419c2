"""Muon against a singular value decomposition, and the measure of what Adam's ε damps."""

import copy

import pytest
import torch
from torch.testing import assert_close

from qfleet_core.config import Config
from qfleet_core.networks import QNetwork
from qfleet_core.spec import Spec
from qfleet_learner.dqn import DQN
from qfleet_learner.muon import hidden_matrices, orthogonalised
from qfleet_learner.update import UpdateStep

SPEC = Spec((9, 8), "uint8", stack=2, actions=3, scale=1 / 255)
NETWORK = {"kind": "cnn", "convolutions": [[4, 3, 2]], "hidden": [6], "noisy": True}


def step_for(**learner):
    torch.manual_seed(0)
    config = Config(env={"id": "Any-v0"}, network=NETWORK, learner=learner)
    return UpdateStep(config, QNetwork(config.network, SPEC), torch.Generator(), DQN(config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
@pytest.mark.parametrize("size", [1e-12, 1e6])
def test_every_direction_is_kept_and_brought_near_length_one(shape, dtype, size):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = size * (u * torch.tensor([1, 0.5, 0.2, 0.1, 0.05, 0.02])) @ v
    found = u.T @ orthogonalised(matrix, dtype).float() @ v.T
    assert_close(found.diag(), torch.ones(6), atol=0.35, rtol=0)
    assert (found - found.diag().diag()).abs().max() < 0.15


def test_a_gradient_of_zeros_moves_nothing():
    assert not orthogonalised(torch.zeros(3, 4), torch.float32).any()


def test_muon_moves_hidden_matrices_by_their_momentum_and_adam_moves_the_rest():
    step = step_for(optimiser="muon", max_gradient_norm=None)
    plain = copy.deepcopy(step.online).to(memory_format=torch.contiguous_format)
    theirs, matrices = dict(plain.named_parameters()), ["torso.0.weight", "actions.0.weight"]
    assert hidden_matrices(plain) == matrices
    adam = torch.optim.Adam([p for name, p in theirs.items() if name not in matrices], 0.01)
    momenta = dict.fromkeys(matrices, 0)
    step.optimiser.learning_rate.fill_(0.01)
    for _ in range(3):
        for name, parameter in step.online.named_parameters():
            theirs[name].grad = torch.randn(parameter.shape)
            parameter.grad.copy_(theirs[name].grad)
        step.optimiser.step()
        adam.step()
        for name in matrices:
            gradient = theirs[name].grad.flatten(1)
            momenta[name] = 0.9 * momenta[name] + gradient
            direction = orthogonalised(gradient + 0.9 * momenta[name], torch.float32)
            length = 0.01 * 0.6 * max(gradient.shape) ** 0.5
            theirs[name].data -= length * direction.view(theirs[name].shape)
        assert_close(step.online.state_dict(), plain.state_dict())


def test_weight_decay_leaves_frozen_parameters_alone():
    config = Config(env={"id": "Any-v0"}, learner={"optimiser": "muon", "weight_decay": 0.5})
    network = QNetwork(config.network, SPEC)
    frozen, trained = network.shared[0].weight.requires_grad_(False), network.actions[0].weight
    before = frozen.clone(), trained.clone()
    optimiser = UpdateStep(config, network, torch.Generator(), DQN(config)).optimiser
    optimiser.learning_rate.fill_(0.5)
    optimiser.step()
    assert_close((frozen, trained), (before[0], 0.75 * before[1]))


@pytest.mark.parametrize(
    ("gradients", "share"),
    [([1e-6] * 4, 1), ([0, 0, 1e-30, 1e-3], 0), ([4e-6, 4e-6, 4e-6, 12e-6], 0.5), ([0] * 4, 0)],
)
def test_the_share_below_epsilon_is_the_worst_layers_and_ignores_dead_units(gradients, share):
    step = step_for(adam_epsilon=1e-4, max_gradient_norm=None)
    for _ in range(3):
        for parameter in step.online.parameters():
            parameter.grad.fill_(1)
        step.online.torso[0].weight.grad.copy_(torch.tensor(gradients).view(4, 1, 1, 1))
        step.optimiser.step()
    assert step.optimiser.share_below_epsilon().item() == pytest.approx(share, abs=1e-4)
