"""The agent, against a twin that keeps each episode's frames in a list."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from qfleet_core.agent import Agent
from qfleet_core.config_sections import NetworkConfig
from qfleet_core.networks import QNetwork
from qfleet_core.spec import Spec
from qfleet_core.weights import get_weights

ENVS, SMALL = 5, NetworkConfig(hidden=(8,))
GOING_ON = np.zeros(ENVS, bool)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Twin:
    def __init__(self, network, spec):
        self.network, self.spec, self.episodes = network, spec, [[] for _ in range(ENVS)]

    def step(self, env, frame, first):
        self.episodes[env] = [*([] if first else self.episodes[env]), frame.copy()]
        stack = ([np.zeros_like(frame)] * self.spec.stack + self.episodes[env])[-self.spec.stack :]
        return self.network(torch.from_numpy(np.array([stack])))[0].detach().numpy()


def pair(spec):
    network, agent = QNetwork(SMALL, spec).eval(), Agent(SMALL, spec, ENVS)
    agent.load(get_weights(network, 0))
    return agent, Twin(network, spec)


@pytest.mark.parametrize("subsets", [False, True], ids=["all rows", "some rows"])
@pytest.mark.parametrize(("stack", "dtype"), [(1, "float32"), (2, "float32"), (4, "uint8")])
def test_each_row_sees_its_own_episode_and_nothing_else(stack, dtype, subsets):
    agent, twin = pair(Spec((3,), dtype, stack, 2))
    rng, frames = np.random.default_rng(0), np.zeros((ENVS, 3), dtype)
    for _ in range(60):
        frames[:] = rng.integers(1, 5, frames.shape)  # environments reuse their buffers too
        rows = rng.permutation(ENVS)[: rng.integers(1, ENVS)].tolist() if subsets else None
        stepping = rows or range(ENVS)
        first = (rng.random(ENVS) < 0.2) & np.isin(range(ENVS), stepping)
        wanted = [twin.step(env, frames[env], first[env]) for env in stepping]
        np.testing.assert_allclose(agent.step(frames, first, rows), wanted, atol=1e-5)


@pytest.mark.parametrize("rows", [None, [1, 3]])
def test_a_fork_goes_on_from_the_same_frames_and_leaves_no_trace(rows):
    agent, twin = pair(Spec((3,), "float32", 3, 2))
    old, decoy, new = np.random.default_rng(0).normal(size=(3, ENVS, 3)).astype(np.float32)
    agent.step(old, ~GOING_ON)
    agent.fork().step(decoy, np.arange(ENVS) == 1, rows)
    wanted = [[twin.step(env, x[env], False) for x in (old, new)][-1] for env in range(ENVS)]
    for each in (agent.fork(), agent):
        np.testing.assert_allclose(each.step(new, GOING_ON), wanted, atol=1e-5)


def test_it_copies_read_only_weights_and_is_noisy_only_with_a_seed():
    config, spec = NetworkConfig(noisy=True), Spec((3,), "float32", 1, 2)
    source, frames = QNetwork(config, spec), np.ones((ENVS, 3), np.float32)
    weights = get_weights(source, 7)
    weights.flat.flags.writeable = False
    quiet, noisy = (Agent(config, spec, ENVS, noise_seed=seed) for seed in (None, 0))
    quiet.load(weights)
    noisy.load(weights)
    wanted = source(torch.from_numpy(frames[:, None])).detach()
    np.testing.assert_allclose(quiet.step(frames, GOING_ON), wanted, atol=1e-6)
    assert quiet.version == 7
    assert len({x.step(frames, GOING_ON).tobytes() for x in (quiet, quiet, noisy, noisy)}) == 3


@pytest.mark.parametrize(
    "head", [{"hidden": ()}, {"hidden": (8,), "dueling": True}, {"noisy": True}]
)
def test_an_actor_in_bfloat16_gives_the_learners_q_values(head):
    config = NetworkConfig(kind="cnn", convolutions=((4, 8, 8),), **head)
    spec = Spec((84, 84), "uint8", 4, 6, scale=1 / 255)
    learning, agent = QNetwork(config, spec), Agent(config, spec, 9, dtype=torch.bfloat16)
    stacks = torch.randint(256, (9, *spec.stack_shape), dtype=torch.uint8)
    plain = learning(stacks)
    learning.readers.compute_in(torch.bfloat16)
    agent.load(get_weights(learning, 0))
    q = agent.fork(stacks[:, :-1].numpy()).step(stacks[:, -1].numpy(), np.zeros(9, bool))
    assert_close(torch.from_numpy(q), learning(stacks))
    assert 0 < (learning(stacks) - plain).abs().max() < 0.01
