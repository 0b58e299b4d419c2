"""A forbidden action is never played, and never valued."""

import numpy as np
import pytest
import torch

import qfleet
from acting import play, set_up
from qfleet_actors.exploration import boltzmann, epsilon_greedy
from qfleet_core.encoding import Encoder
from qfleet_core.networks import QNetwork
from qfleet_learner.dqn import DQN
from qfleet_learner.feed import Batch
from quizzes import train
from worlds import World, world

Q = [1.0, 2.0, 3.0, 100.0]  # the last is forbidden


@pytest.mark.parametrize(
    ("choose", "level", "shares"),
    [
        (epsilon_greedy, 0.5, [0.25, 0, 0.75, 0]),
        (boltzmann, 2 / np.log(3), [0.25, 0, 0.75, 0]),
    ],
)
def test_exploration_shares_its_chances_among_allowed_actions(choose, level, shares):
    q, barred = np.tile(Q, (20_000, 1)), np.tile([False, True, False, True], (20_000, 1))
    counts = np.bincount(choose(q, level, np.random.default_rng(0), barred), minlength=4)
    assert counts / 20_000 == pytest.approx(shares, rel=0.05)


def test_first_priorities_bootstrap_from_allowed_actions():
    settings = {"learner.gamma": 0.5}
    stored, _ = play("quizzes:Quiz", 40, settings, {"bias": Q}, delay=True, masks=True)
    waits = [each for each in stored if each.discount]
    assert {each.action for each in stored} == {0, 1, 2}
    assert waits
    assert [each.priority for each in waits] == [abs(0.5 * 3 - Q[each.action]) for each in waits]


SOFT = np.log(np.exp(Q[:3]).sum())


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"learner.double": False}, 0.5 * 3),
        ({"learner.double": True}, 0.5 * 3),
        ({"network.quantiles": 4}, 0.5 * 3),
        (
            {"learner": {"munchausen": True, "munchausen_temperature": 1, "munchausen_scale": 1}},
            (3 - SOFT) + 0.5 * SOFT,
        ),
    ],
)
def test_targets_value_only_allowed_actions(settings, wanted):
    config, spec = set_up("quizzes:Quiz", settings | {"learner.gamma": 0.5}, masks=True)
    network = QNetwork(config.network, spec)
    with torch.no_grad():
        network.actions[0].weight.zero_()
        network.actions[0].bias.copy_(torch.tensor(Q))
    frames = np.zeros((1, *spec.frame_shape), spec.dtype)
    Encoder(spec).write(frames, 0, 0, [1, 1, 1, 0])
    stacks = torch.from_numpy(frames[None])
    batch = Batch(stacks, torch.tensor([2]), torch.tensor([9.0]), torch.tensor([0.5]), stacks, None)
    outcome = DQN(config)(network, network, batch, torch.Generator())
    assert outcome.priorities.item() == pytest.approx(9 + wanted - 3, abs=1e-5)


@pytest.mark.slow
def test_evaluation_and_policies_obey_masks():
    train({"eval.epsilon": 1, "stop.env_steps": 16}, masks=True)
    assert 0 < qfleet.evaluate("run", episodes=40).mean < 1  # the quiz asserts the mask
    policy = qfleet.load_policy("run")
    assert [policy.act(0, mask) for mask in np.eye(4)] == [-1, 0, 1, 2]
    assert np.isneginf(policy.q_values(0, [1, 0, 1, 0])).tolist() == [False, True, False, True]
    with pytest.raises(qfleet.BadInputError, match="allows no action"):
        policy.act(0, [0, 0, 0, 0])


@world
class Untidy(World):
    """Counts its steps in one reused buffer, and has whichever fault it is asked for."""

    def __init__(self, fault=None):
        super().__init__(limit=3)
        self.fault, self.buffer = fault, np.zeros(1)

    def observe(self):
        self.buffer[0] = self.steps
        return None if self.fault in ("end", "cut") and self.steps == 3 else self.buffer

    def play(self, action):
        return 1.0, self.fault == "end" and self.steps == 3

    def info(self):
        masks = {"stuck": [0, 0], "indices": [1], "late": [1, 1] if self.steps == 2 else None}
        return {"action_mask": masks.get(self.fault)}

    def reset(self, **options):
        started = super().reset(**options)
        return started[0] if self.fault == "old-reset" else started

    def step(self, action):
        return super().step(action)[: 4 if self.fault == "old-step" else 5]


def test_the_observation_after_termination_may_be_anything():
    stored, scores = play("Untidy-v0", 20, fault="end")
    assert set(scores) == {3}
    assert {each.discount for each in stored if each.stack.item() == 2} == {0}


def test_a_reused_observation_buffer_is_copied():
    stored, _ = play("Untidy-v0", 20)
    assert {(e.stack.item(), e.next_stack.item()) for e in stored} == {(0, 1), (1, 2), (2, 3)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("stuck", "allows no action, but the episode has not ended"),
        ("indices", "a 0 or a 1 for each of the 2 actions"),
        ("late", "Give one from reset"),
        ("cut", "observation should be numbers, and is None"),
        ("old-reset", r"reset should return \(observation, info\)"),
        ("old-step", "the old Gym API"),
    ],
)
def test_an_environment_that_breaks_the_contract_is_refused_at_launch(fault, message):
    with pytest.raises(qfleet.BadInputError, match=message):
        train({"env.id": "Untidy-v0"}, fault=fault)
