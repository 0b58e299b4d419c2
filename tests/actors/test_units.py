"""Learning does not depend on the units of observations or rewards."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import qfleet
from qfleet_core.config_sections import NetworkConfig
from qfleet_core.inputs import Readers
from qfleet_core.spec import Spec
from qfleet_core.units import Standardiser, ValueScale
from worlds import World


class Corridor(World):
    """Walk right for a prize. Each reading is `gain` × its value + `offset`."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, pay=1.0, gain=(1, 1, 1), offset=(0, 0, 0), prize_only=False):
        super().__init__(limit=12)
        self.pay, self.gain, self.offset, self.cost = pay, gain, offset, 0.125 * (not prize_only)

    def begin(self):
        self.place = 0

    def play(self, action):
        self.place = max(0, self.place + 2 * action - 1)
        return self.pay * ((self.place == 4) - self.cost), self.place == 4

    def observe(self):
        values = np.array([self.place + 1, self.np_random.integers(1, 4), 1])
        return (values * self.gain + self.offset).astype(np.float32)


def own(shape, actions):
    return torch.nn.Sequential(torch.nn.Linear(*shape, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))


def train(out, settings=(), **kwargs):
    config = {
        "env": {"id": f"{__name__}:Corridor", "kwargs": kwargs},
        "exploration.epsilon": 1,
        "replay": {"warmup_transitions": 100, "samples_per_insert": 8},
        "learner": {"batch_size": 32, "gamma": 0.5, "target_period_updates": 10, "threads": 1},
        "learner.learning_rate": {"start": 3e-3, "end": 0, "env_steps": 2000},
        "stop.env_steps": 2000,
        "metrics.port": None,
    }
    status = qfleet.train(config, dict(settings), out=out, serial=True, progress=False)
    return status, qfleet.load_policy(out, "latest")


def q_along_the_corridor(policy, gain=1, offset=0):
    values = []
    policy.reset()
    for place in range(4):
        observation = np.array([place + 1, 2, 1]) * gain + offset
        values.append(policy.q_values(observation))
        policy.act(observation)
    return np.array(values)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"env.frame_stack": 2, "network": {"dueling": True, "noisy": True, "quantiles": 3}},
        {"network.kind": f"{__name__}:own"},
    ],
)
def test_other_units_give_the_very_same_run(settings):
    """Powers of two, so that even the rounding is the same."""
    gain, settings = np.array([2.0**20, 2.0**-20, 4]), settings | {"stop.env_steps": 600}
    status, plain = train("plain", settings)
    for pay in (2.0**-40, 2.0**40):
        scaled, policy = train(f"at {pay}", settings, pay=pay, gain=gain.tolist())
        found = q_along_the_corridor(policy, gain) / pay
        np.testing.assert_array_equal(found, q_along_the_corridor(plain))
        assert (scaled.loss, scaled.q_mean / pay) == (status.loss, status.q_mean)


@pytest.mark.slow
@pytest.mark.parametrize("pay", [1e-6, 1e6])
def test_values_are_exact_in_the_environments_units_after_a_resume_and_in_the_export(pay):
    units = {"gain": [1e-3, 1e5, 1], "offset": [5, -1e7, 1e9], "pay": pay, "prize_only": True}
    train("run", {"stop.env_steps": 1000}, **units)
    status, policy = train("run", **units)
    exact = [[0.0625, 0.125], [0.0625, 0.25], [0.125, 0.5], [0.25, 1]]
    found = q_along_the_corridor(policy, units["gain"], units["offset"])
    np.testing.assert_allclose(found / pay, exact, atol=0.03)
    assert status.eval_score == pay
    qfleet.export("run", "policy.onnx", "latest")
    last = np.array([[5.004, -9.8e6, 1e9 + 1]], np.float32)
    (q,) = onnxruntime.InferenceSession("policy.onnx").run(["q_values"], {"observation": last})
    np.testing.assert_allclose(q[0], found[3], rtol=1e-3)


@pytest.mark.parametrize("more", [{}, {"learner.munchausen": True, "learner.loss": "squared"}])
def test_rewards_that_are_all_zero_leave_the_scale_unset(more):
    status, policy = train("run", more | {"stop.env_steps": 300}, pay=0)
    assert status.loss < 1
    assert float(policy._agent.network.value_scale.batches) == 0


def test_statistics_are_those_of_all_the_batches_together():
    batches = torch.randn(6, 50, 3, generator=torch.Generator().manual_seed(0))
    batches = batches * torch.tensor([1e-6, 1, 1e20]) + torch.arange(6).view(6, 1, 1) * 1e-6
    standardiser = Standardiser((3,))
    for batch in batches:
        standardiser.observe(batch, batches=2)
    together = batches.flatten(0, 1).double()
    torch.testing.assert_close(standardiser.mean.double(), together.mean(0), rtol=1e-4, atol=0)
    wanted = together.std(0, correction=0)
    torch.testing.assert_close(standardiser.scale.double(), wanted, rtol=1e-4, atol=0)


def test_rare_values_stay_apart_and_a_constant_that_changes_stays_bounded():
    batch = torch.zeros(10_000, 2)
    batch[:2, 0], batch[:, 1] = torch.tensor([1.0, 2.0]), 7
    standardiser = Standardiser((2,))
    standardiser.observe(batch, batches=1)
    seen = standardiser(torch.tensor([[1.0, 7], [2, 7.001]]))
    torch.testing.assert_close(seen, torch.tensor([[2.5, 0], [5, 10]]), atol=1e-3, rtol=0)


def test_a_rare_large_reward_sets_the_scale_before_it_is_trained_on():
    scale, rewards = ValueScale(), torch.full((100,), 1e-3)
    for _ in range(1000):
        scale.observe(rewards, batches=1)
    rewards[0] = -3000
    scale.observe(rewards, batches=1)
    assert scale(torch.ones(())) == 300


def test_a_pictures_pixels_share_the_statistics_of_their_channel():
    spec = Spec((5, 6, 2), "uint8", stack=1, actions=2, scale=1 / 255, channels_last=True)
    readers = Readers(spec, spec.leaves, NetworkConfig())
    stacks = torch.zeros(4, 1, 5, 6, 2, dtype=torch.uint8)
    stacks[:, :, :, :3, 0], stacks[:2, ..., 1] = 10, 200
    readers.observe(stacks, batches=1)
    (images,) = readers.read(stacks)
    assert images[0, 0, 0].tolist() == [1, 1, 1, -1, -1, -1]
    assert images[:, 1, 0, 0].tolist() == [1, 1, -1, -1]
