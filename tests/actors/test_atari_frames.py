"""Real ROMs, against ALE's own frame stacking."""

from contextlib import closing

import ale_py
import numpy as np
import pytest

from acting import linear_weights, packets, set_up, started_actor, unpack
from qfleet import BadInputError
from qfleet.capacity.plan import Plan
from qfleet_actors.envs import make_env
from qfleet_actors.evaluator import Evaluator
from qfleet_core.seeds import Stream


@pytest.mark.slow
@pytest.mark.parametrize("max_frames", [108_000, 200], ids=["game over", "time limit"])
def test_stored_stacks_equal_ales_own_byte_for_byte_across_game_ends(max_frames, monkeypatch):
    env = {"frame_stack": 4, "life_loss_ends_return": True}
    settings = {"env": env, "learner.gamma": 0.5, "actors.chunk_steps": 20}
    config, spec = set_up("ALE/Breakout-v5", settings, max_num_frames_per_episode=max_frames)
    calls = []

    class Watched(ale_py.AtariVectorEnv):
        def reset(self, *, seed):
            calls.append(seed.copy())
            return super().reset(seed=seed)

        def step(self, actions):
            calls.append(actions.copy())
            return super().step(actions)

    twin = ale_py.AtariVectorEnv(
        "breakout",
        2,
        num_threads=1,
        stack_num=4,
        reward_clipping=False,
        repeat_action_probability=0.25,
        max_num_frames_per_episode=max_frames,
    )
    monkeypatch.setattr(ale_py, "AtariVectorEnv", Watched)
    steps = 60 if max_frames == 200 else 360
    with started_actor(config, spec) as actor:
        sent = packets(actor, steps + 1)
        scores = actor.report().scores

    stacks, info = twin.reset(seed=calls[0])
    ended, running, true_scores, expected = np.zeros(2, bool), np.zeros(2), [], []
    for row, actions in enumerate(calls[1:]):
        before, lives = stacks.copy(), info["lives"].copy()
        stacks, rewards, terminated, truncated, info = twin.step(actions)
        for e in np.flatnonzero(~ended) if row < steps else ():
            discount = 0 if terminated[e] or info["lives"][e] < lives[e] else 0.5
            step = (before[e].tobytes(), actions[e], rewards[e], discount, stacks[e].tobytes())
            expected.append(((row // 20, e, row), step))
            running[e] += rewards[e]
        ended = terminated | truncated
        true_scores += running[ended].tolist()
        running[ended] = 0

    stored = [
        (e.stack.tobytes(), e.action, e.reward, e.discount, e.next_stack.tobytes())
        for e in unpack(sent, config, spec)
    ]
    assert len(true_scores) >= 2
    assert scores == true_scores
    assert all(ours == step for ours, (_, step) in zip(stored, sorted(expected), strict=True))


@pytest.mark.slow
def test_evaluation_scores_do_not_depend_on_how_many_games_play_at_once():
    settings = {"eval": {"episodes": 4, "epsilon": 0.3, "max_episode_steps": 150}}
    config, spec = set_up("ALE/SpaceInvaders-v5", settings)
    matrix = np.random.default_rng(0).normal(size=(spec.actions, 84 * 84))
    weights, info = (
        linear_weights(config, spec, matrix=matrix),
        Plan(config, spec, 0, 1).policy_info(),
    )
    scores = []
    for envs in (1, 3):
        with closing(Evaluator(info, envs)) as evaluator:
            scores.append(evaluator.evaluate(weights, 0, Stream.FRESH_EVALUATION).scores)
    assert scores[0] == scores[1]
    assert len(set(scores[0])) > 1


def test_an_older_id_gives_the_same_frames_and_a_wrong_action_is_refused():
    config, spec = set_up("PongNoFrameskip-v4")
    assert (spec.frame_shape, spec.dtype, spec.actions) == ((84, 84), "uint8", 6)
    with make_env(config.env) as env:
        env.reset(seed=0)
        with pytest.raises(BadInputError, match="Action 6 is not in"):
            env.step(6)
