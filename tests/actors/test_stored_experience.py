"""What an actor stores, audited transition by transition."""

import gymnasium as gym
import numpy as np
import pytest

from acting import linear_weights, packets, play, set_up, started_actor, unpack
from qfleet import TrainingError
from qfleet_actors.returns import n_step_returns
from qfleet_core.errors import DivergedError
from worlds import ThreeLives, World, world

COUNTER = "worlds:Counter-v0"
ONE_ENV = {"actors.envs_per_actor": 1}


def place(stack):
    return tuple(int(number) for number in stack[-1])


def by_place(stored):
    """(episode, step) -> (return, discount, next step), for one Counter."""
    return {place(e.stack)[1:]: (e.reward, e.discount, place(e.next_stack)[2]) for e in stored}


def naive_stack(name, episode, step, size):
    steps = range(step - size + 1, step + 1)
    return [[name, episode, s] if s >= 0 else [0, 0, 0] for s in steps]


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize(
    ("chunk_steps", "n", "stack"),
    [(1, 1, 1), (1, 5, 3), (2, 3, 4), (5, 1, 2), (16, 3, 4), (7, 9, 9)],
)
def test_each_real_step_is_stored_once_and_none_joins_two_episodes(chunk_steps, n, stack, truncate):
    settings = {"actors.chunk_steps": chunk_steps, "learner.n_step": n, "env.frame_stack": stack}
    lengths, rewards = [1, 3, 7], [1.0, 1000.0]
    stored, _ = play(
        COUNTER,
        80,
        settings | {"learner.gamma": 0.5},
        lengths=lengths,
        rewards=rewards,
        truncate=truncate,
    )

    rows = [(e, s) for e in range(30) for s in range(lengths[e % 3] + 1)]
    sent = rows[: (80 - n) // chunk_steps * chunk_steps]
    real = [(episode, step) for episode, step in sent if step < lengths[episode % 3]]
    names = {place(e.stack)[0] for e in stored}
    assert len(names) == 2
    for name in names:
        assert [place(e.stack)[1:] for e in stored if place(e.stack)[0] == name] == real
    for experience in stored:
        name, episode, step = place(experience.stack)
        left = lengths[episode % 3] - step
        k = min(n, left)
        assert experience.reward == sum(rewards[episode % 2] * 0.5**i for i in range(k))
        assert experience.discount == (0 if k == left and not truncate else 0.5**k)
        assert experience.stack.tolist() == naive_stack(name, episode, step, stack)
        assert experience.next_stack.tolist() == naive_stack(name, episode, step + k, stack)


@pytest.mark.parametrize("chunk_steps", [1, 2, 3, 4, 16])
def test_a_short_window_is_discounted_by_its_own_length_whatever_the_chunk(chunk_steps):
    settings = ONE_ENV | {"learner": {"n_step": 3, "gamma": 0.9}, "actors.chunk_steps": chunk_steps}
    stored, _ = play(COUNTER, 20, settings, lengths=[4], rewards=[1, 1000], truncate=True)
    found = [by_place(stored)[0, step] for step in range(4)]
    expected = [(2.71, 0.729, 3), (2.71, 0.729, 4), (1.9, 0.81, 4), (1, 0.9, 4)]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_n_step_windows_close_at_terminations_and_time_limits():
    rewards = np.array([[1.0, 2, 4, 8, 16, 32]]).T
    terminal = np.array([[0, 1, 0, 0, 0, 0]], bool).T
    last = np.array([[0, 0, 0, 1, 0, 0]], bool).T
    returns, discounts, steps = n_step_returns(rewards, terminal, last, 0.25, 3)
    assert returns[:, 0].tolist() == [1.5, 2, 6, 8]
    assert discounts[:, 0].tolist() == [0, 0, 0.0625, 0.25]
    assert steps[:, 0].tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("truncate", "expected"), [(True, [0.5, 0.25, 0.5]), (False, [0.5, 1.5, 3])]
)
def test_first_priorities_are_the_actors_own_td_errors(truncate, expected):
    # The greedy Q is 2, 3, 4, 5 along the episode. With a time limit, the errors are
    # 1.5 + 4/4 − 2, 1.5 + 5/4 − 3 and 1 + 5/2 − 4. After termination the 5 counts for nothing.
    weights = {"matrix": [[0, 0, -5], [0, 0, 1]], "bias": [-100, 2]}
    settings = ONE_ENV | {"learner": {"n_step": 2, "gamma": 0.5}, "exploration.epsilon": 0}
    stored, _ = play(COUNTER, 18, settings, weights, lengths=[3], truncate=truncate)
    np.testing.assert_allclose([e.priority for e in stored[:3]], expected)


def test_a_first_priority_uses_the_action_taken_and_the_best_next_action():
    settings = {"exploration.epsilon": 1, "learner.gamma": 0.5}
    stored, _ = play("worlds:Constant-v0", 40, settings, {"bias": [1, 10]})
    assert {(e.action, e.priority) for e in stored} == {(0, 1 + 5 - 1), (1, 10 - (1 + 5))}


@pytest.mark.parametrize(
    ("life_ends_return", "returns", "discounts"),
    [
        (False, [0.5, 1.25, 0.5, 1.25, 0.5, 1], [0.125, 0.125, 0.125, 0, 0, 0]),
        (True, [0.5, 1] * 3, [0] * 6),
    ],
)
def test_scores_are_whole_and_unclipped_whatever_is_learned(life_ends_return, returns, discounts):
    env = {"clip_rewards": True, "life_loss_ends_return": life_ends_return, "frame_stack": 2}
    settings = ONE_ENV | {"env": env, "learner": {"n_step": 3, "gamma": 0.5}}
    stored, scores = play("worlds:ThreeLives-v0", 21, settings)
    assert scores == [30, 30, 30]
    assert [e.reward for e in stored[:12]] == returns * 2
    assert [e.discount for e in stored[:12]] == discounts * 2
    assert stored[2].stack.tolist() == [1, 2], "a lost life does not restart the stack"


@world
class ExtraLife(ThreeLives):
    """Gains a life at its time limit, and tells of lives only in `step`."""

    def __init__(self):
        World.__init__(self, limit=2)

    def info(self):
        return {"lives": self.steps} if self.steps else {}


def test_a_new_game_with_fewer_lives_is_not_a_lost_life():
    stored, _ = play("ExtraLife-v0", 20, {"env.life_loss_ends_return": True, "learner.gamma": 0.5})
    assert {e.discount for e in stored} == {0.5}


@pytest.mark.parametrize(("reward", "learned"), [(-7, -1), (0.25, 0.25), (7, 1)])
def test_clipping_limits_rewards_and_keeps_small_ones(reward, learned):
    stored, scores = play("worlds:Constant-v0", 20, {"env.clip_rewards": True}, reward=reward)
    assert {e.reward for e in stored} == {learned}
    assert set(scores) == {5 * reward}


def test_actions_are_stored_from_zero_and_played_by_the_environments_numbers():
    stored, _ = play("worlds:Echo-v0", 100, first_action=-2)
    assert {(e.action, e.reward) for e in stored} == {(0, -2), (1, -1), (2, 0), (3, 1)}


def test_loaded_weights_change_the_actions_and_packets_name_the_oldest_version():
    config, spec = set_up("worlds:Echo-v0", {"exploration.epsilon": 0}, length=1000)
    with started_actor(config, spec, bias=[0, 0, 1, 0], version=50) as actor:
        sent = packets(actor, 20)
        actor.load(linear_weights(config, spec, bias=[0, 1, 0, 0], version=7))
        sent += packets(actor, 29)
    actions = np.concatenate([p.transitions["action"].reshape(2, 16) for p in sent], axis=1)
    assert actions.tolist() == [[2] * 20 + [1] * 28] * 2
    assert [(p.sequence, p.weights_version) for p in sent] == [(1, 50), (2, 50), (3, 7)]


def test_a_nan_reward_names_the_environment_and_is_never_sent():
    config, spec = set_up("worlds:NanReward-v0", {"actors.chunk_steps": 1}, after=4)
    with started_actor(config, spec) as actor:
        stored = unpack(packets(actor, 4), config, spec)
        with pytest.raises(TrainingError, match="NanReward-v0 returned a NaN or infinite reward"):
            actor.step()
    assert {e.reward for e in stored} == {1}


@world
class HugeObservation(World):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def observe(self):
        return np.array([1e300 if self.steps == 2 else 0])


def test_numbers_beyond_float32_are_refused_by_their_source():
    with pytest.raises(TrainingError, match=r"HugeObservation-v0 returned .* observation"):
        play("HugeObservation-v0", 20)
    with pytest.raises(TrainingError, match="rewards sum beyond float32"):
        play("worlds:Constant-v0", 20, {"learner.n_step": 3}, reward=3e38)
    with pytest.raises(DivergedError, match="an actor's Q-values"):
        play("worlds:Constant-v0", 20, weights={"bias": np.nan})
