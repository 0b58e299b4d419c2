"""Actions, masks, observations, kwargs and wrappers, as other people's environments have them."""

import itertools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces, wrappers

import qfleet
from qfleet.settings.sources import load_config
from qfleet_actors.envs import make_env
from worlds import World

QUICK = {
    "actors": {"envs_per_actor": 4, "chunk_steps": 4},
    "exploration.epsilon": 1,
    "network.hidden": [32],
    "replay": {"warmup_transitions": 100, "samples_per_insert": 8},
    "learner": {"batch_size": 32, "learning_rate": 0.01, "loss": "squared", "threads": 1},
    "eval.episodes": 8,
    "stop.env_steps": 600,
    "metrics.port": None,
}
NORMALISE = "gymnasium.wrappers:NormalizeObservation"


def train(name, settings=(), out="run", **kwargs):
    env = {"id": f"{__name__}:{name}", "kwargs": kwargs}
    return qfleet.train(QUICK | {"env": env}, dict(settings), out=out, serial=True, progress=False)


def served(feed, run="run"):
    qfleet.export(run, "policy.onnx")
    return onnxruntime.InferenceSession("policy.onnx").run(["action", "q_values"], feed)


ACTIONS = {
    "dials": (spaces.MultiDiscrete([2, 3], start=[-1, 5], dtype=np.int32), [0, 6]),
    "board": (spaces.MultiDiscrete([[2, 1], [2, 2]]), [[1, 0], [0, 1]]),
    "switches": (spaces.MultiBinary(3), [1, 0, 1]),
    "keyboard": (spaces.MultiBinary(13), None),
}


class Safe(World):
    """One step, which pays 1 for each part of the action that is right."""

    def __init__(self, kind, mask=None):
        super().__init__(limit=1)
        (self.action_space, self.code), self.mask = ACTIONS[kind], mask

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observe(), float((action == self.code).sum()), True, False, self.info()

    def info(self):
        return {"action_mask": self.mask}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dials", "board", "switches"])
def test_actions_with_parts_are_learned_and_given_as_the_environment_takes_them(kind):
    space, code = ACTIONS[kind]
    assert train("Safe", kind=kind).eval_score == np.size(code)
    action = qfleet.load_policy("run").act([1.0])
    assert (action.tolist(), action.dtype) == (code, space.dtype)
    if kind != "switches":
        assert served({"observation": np.ones((2, 1), np.float32)})[0].tolist() == [code] * 2


@pytest.mark.parametrize("mask", [[1, 0, 1, 0, 1], ([1, 0], [1, 0, 1])])
def test_a_mask_for_each_part_bars_every_combination_with_a_barred_value(mask):
    """Both right values are barred, so even random play scores nothing."""
    status = train("Safe", {"stop.env_steps": 200}, kind="dials", mask=mask)
    assert (status.train_score, status.eval_score) == (0, 0)
    allowed = [a == -1 and b != 6 for a, b in itertools.product((-1, 0), (5, 6, 7))]
    assert np.isfinite(qfleet.load_policy("run").q_values([1.0], mask)).tolist() == allowed
    if isinstance(mask, list):
        feed = {"observation": np.ones((1, 1), np.float32), "action_mask": np.array([mask], bool)}
        assert np.isfinite(served(feed)[1][0]).tolist() == allowed


class Locked(Safe):
    observation_space = spaces.Dict(action_mask=spaces.Tuple(map(spaces.MultiBinary, (2, 3))))

    def observe(self):
        return {"action_mask": (np.array([1, 0]), np.array([1, 0, 1]))}


def test_a_mask_in_pieces_is_obeyed_inside_the_observation_too():
    assert train("Locked", {"stop.env_steps": 100}, kind="dials").train_score == 0


def test_too_many_combinations_are_refused_with_the_limit():
    with pytest.raises(qfleet.BadInputError, match="more than 4,096 ways"):
        train("Safe", kind="keyboard")


class Pegs(World):
    """Five holes to fill. A filled one is illegal, and ends the game with -1."""

    action_space = spaces.Discrete(5)
    observation_space = spaces.Dict(
        board=spaces.MultiBinary(5),
        action_mask=spaces.Box(0, 1, (5,), np.int8),
        notes=spaces.Dict(mission=spaces.Text(9)),
    )

    def begin(self):
        self.filled = np.zeros(5, np.int8)

    def play(self, action):
        illegal, self.filled[action] = self.filled[action], 1
        return -1.0 if illegal else 1.0, bool(illegal)

    def observe(self):
        return {"board": self.filled, "action_mask": 1 - self.filled, "notes": {"mission": "fill"}}


@pytest.mark.slow
@pytest.mark.parametrize("omit", [["notes.mission"], ["notes", "action_mask"]])
def test_a_mask_in_the_observation_is_obeyed_everywhere(omit):
    status = train("Pegs", {"env.omit": omit, "stop.env_steps": 200})
    assert (status.train_score, status.eval_score) == (5, 5)
    board = np.array([1, 1, 0, 1, 1], np.uint8)
    q = qfleet.load_policy("run").q_values({"board": board, "action_mask": 1 - board})
    assert np.isfinite(q).tolist() == [False, False, True, False, False]
    name, dtype = ("action_mask", bool) if len(omit) == 2 else ("observation.action_mask", "f")
    feed = {"observation.board": board[None], name: (1 - board[None]).astype(dtype)}
    np.testing.assert_allclose(served(feed)[1][0], q, rtol=1e-4)
    ignored = {"env.omit": omit, "env.use_action_mask": False, "stop.env_steps": 200}
    assert train("Pegs", ignored, out="ignored").train_score < 4


@pytest.mark.parametrize(
    ("omit", "message"),
    [([], r"Text space .* 'env\.omit=\[notes\.mission\]'"), (["note"], "Did you mean notes")],
)
def test_a_text_leaf_is_refused_with_the_key_that_leaves_it_out(omit, message):
    with pytest.raises(qfleet.BadInputError, match=message):
        train("Pegs", {"env.omit": omit})


class Flash(World):
    """The right action is the colour that flashed at the first of two steps."""

    action_space = spaces.Discrete(3)

    def __init__(self, last=True):
        super().__init__(limit=None)
        self.last = last
        self.observation_space = spaces.Box(0, 255, (6, 7, 3) if last else (3, 6, 7), np.uint8)

    def begin(self):
        self.colour = self.np_random.integers(3)

    def play(self, action):
        return float(self.steps == 2 and action == self.colour), self.steps == 2

    def observe(self):
        picture = np.zeros((6, 7, 3), np.uint8)
        picture[2:4, 1:5, self.colour] = 255 * (self.steps == 0)
        return picture if self.last else picture.transpose(2, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("last", [True, False])
def test_stacked_colour_frames_get_convolutions_on_all_their_channels(last):
    stack = {"id": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": 4}}
    status = train("Flash", {"preset": "auto", "env.wrappers": [stack]}, last=last)
    policy = qfleet.load_policy("run")
    assert (policy.info.network.kind, status.eval_score) == ("cnn", 1)
    assert policy._agent.network.torso[0].in_channels == 12
    if last:
        observation = qfleet.make_env("run").reset(seed=0)[0]
        q = served({"observation": observation[None]})[1][0]
        np.testing.assert_allclose(q, policy.q_values(observation), rtol=1e-3)
        metadata = {entry.key: entry.value for entry in onnx.load("policy.onnx").metadata_props}
        assert json.loads(metadata["wrappers"]) == [stack]
        assert "Not the raw observation" in metadata["observation"]
        assert "FrameStackObservation({'stack_size': 4})" in metadata["observation"]


class Given(World):
    def __init__(self, goal: tuple[int, int] = (0, 0), strict=None, **more):
        super().__init__()
        assert strict is None or isinstance(strict["size"], tuple)
        self.given = {"goal": goal, "strict": strict, **more}


def test_tuples_and_numpy_values_arrive_as_they_were_given_and_are_stored():
    more = {"walls": [(1, 2), {"door": (3, (4, 5))}], "rate": np.float32(0.5), "n": np.int64(3)}
    short = {"stop.env_steps": 20, "eval.env_kwargs": {"weights": np.array([1, 2], np.int8)}}
    train("Given", short, **more)
    resumed = qfleet.train("run/config.yaml", ["stop.env_steps=40"], out="run", serial=True)
    assert resumed.env_steps == train("Given", short | {"stop.env_steps": 40}, **more).env_steps
    given = qfleet.make_env("run").unwrapped.given
    weights = given.pop("weights")
    assert given == {"goal": (0, 0), "strict": None, **more}
    assert (weights.tolist(), weights.dtype) == ([1, 2], np.int8)


def test_a_yaml_list_is_a_tuple_only_where_one_is_needed():
    def given(*kwargs):
        config = load_config({"env.id": f"{__name__}:Given"}, [f"env.kwargs.{k}" for k in kwargs])
        return make_env(config.env).unwrapped.given

    assert given("goal=[1, 2]", "path=[3]") == {"goal": (1, 2), "strict": None, "path": [3]}
    assert given("strict={size: [6, 7]}")["strict"] == {"size": (6, 7)}
    assert given("path={$tuple: [3]}")["path"] == (3,)


def test_resize_observation_works_from_yaml():
    pytest.importorskip("cv2")
    resize = 'env.wrappers=[{id: "gymnasium.wrappers:ResizeObservation", kwargs: {shape: [5, 5]}}]'
    env = make_env(load_config(f"{__name__}:Flash", [resize]).env)
    assert env.reset(seed=0)[0].shape == (5, 5, 3)


class Gauge(World):
    """One step. Action 0 suits a reading of 100, and action 1 one of 200. The right one pays 7."""

    observation_space = spaces.Box(0, 300, (1,))

    def begin(self):
        self.high = int(self.np_random.integers(2))

    def play(self, action):
        return 7.0 * (action == self.high), True

    def observe(self):
        return np.array([100 + 100 * self.high], np.float32)


def normalised_gauge(clipped=False):
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(Gauge()))
    return wrappers.TransformObservation(env, np.tanh, None) if clipped else env


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "listed"),
    [("Gauge", [NORMALISE, "gymnasium.wrappers:NormalizeReward"]), ("normalised_gauge", [])],
)
def test_the_normalising_wrappers_leave_one_set_of_statistics_and_true_units(name, listed):
    assert train(name, {"env.wrappers": listed}).eval_score == 7
    for envs in (1, 8):
        assert qfleet.evaluate("run", envs=envs).scores == [7] * 8
    readings = np.array([[100], [200]], np.float32)
    q = list(map(qfleet.load_policy("run").q_values, readings))
    np.testing.assert_allclose(q, [[7, 0], [0, 7]], atol=0.3)
    if listed:
        np.testing.assert_allclose(served({"observation": readings})[1], q, atol=1e-3)
        assert qfleet.export("run", "policy.onnx").observation.endswith("as it comes.")


def test_normalising_that_no_policy_could_repeat_is_refused():
    with pytest.raises(qfleet.BadInputError, match="TransformObservation works on the output of"):
        train("normalised_gauge", clipped=True)
    with pytest.raises(qfleet.BadInputError, match=r"network\.standardise_observations=true"):
        train("normalised_gauge", {"network.standardise_observations": False})


class Doubled(gym.Wrapper):
    """Takes two steps for one, and one more in each reset. It pays its own kind of reward."""

    def reset(self, **options):
        self.env.reset(**options)
        return self.env.step(0)[0], {}

    def step(self, action):
        self.env.step(action)
        observation, _, *rest = self.env.step(action)
        return observation, -0.5, *rest


CLIP = {"id": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 0.01}}


@pytest.mark.parametrize(
    ("listed", "own", "wrapped", "more"),
    [
        ([CLIP], 5, 0.05, {}),
        (["gymnasium.wrappers:NormalizeReward", CLIP], 5, 0.05, {}),
        ([f"{__name__}:Doubled"], 4, -1, {}),
        pytest.param(
            [CLIP],
            5,
            0.05,
            {"env.own_process": True, "actors.envs_per_actor": 1},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_scores_are_in_the_games_own_units_whatever_is_learned_from(listed, own, wrapped, more):
    settings = {"env.wrappers": listed, "learner.gamma": 0} | more
    status = train("World", settings)
    assert (status.train_score, status.eval_score) == (own, own)
    learned = qfleet.load_policy("run").q_values([1.0])
    np.testing.assert_allclose(learned, 0.01 if wrapped > 0 else -0.5, rtol=0.05)
    if not more:
        train("World", settings | {"env.scores": "wrapped", "stop.env_steps": 20}, out="other")
        scores = qfleet.evaluate("other")
        assert (scores.mean, scores.protocol["rewards"]) == (pytest.approx(wrapped), "wrapped")
    assert not Path("run/output.log").exists()
