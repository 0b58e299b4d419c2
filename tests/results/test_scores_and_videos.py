import json
import shutil
import sys
import threading
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageSequence
from scipy import stats
from typer.testing import CliRunner

import qfleet
from qfleet import cli
from qfleet.capacity import machine
from qfleet.results import atari_scores
from qfleet.results.playing import with_colour_screen
from qfleet.results.video import open_video
from qfleet.runs.folder import RunFolder
from qfleet_actors.atari import AtariGame
from qfleet_actors.envs import make_env
from qfleet_core.config_sections import EnvConfig

BRIEF = {"learner.threads": 1, "stop.env_steps": 64, "stop.score": None, "eval.episodes": 1}


class Painted(gym.Env):
    """Lasts a random number of steps, pays 1 for each, and is drawn a shade redder after each."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, render_mode=None, blank=False):
        self.render_mode, self.blank = render_mode, blank

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.np_random.integers(3, 12)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.steps == self.length, False, {}

    def render(self):
        if self.render_mode == "rgb_array" and not self.blank:
            return np.full((33, 47, 3), (20 * self.steps, 40, 200), np.uint8)
        return None


gym.register("Painted-v0", Painted)
gym.register("AlwaysPainted-v0", lambda: Painted("rgb_array"))


def train(out, config, overrides=None):
    qfleet.train(config, BRIEF | (overrides or {}), out=out, serial=True, progress=False)
    return out


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    return train(tmp_path_factory.mktemp("painted"), "Painted-v0")


@pytest.fixture(scope="module")
def breakout(tmp_path_factory):
    small = {"replay.capacity": 2000, "replay.warmup_transitions": 1000, "actors.count": 1}
    small |= {"actors.envs_per_actor": 1, "network.hidden": [8], "eval.epsilon": 1.0}
    small |= {"env.id": "ALE/Breakout-v5", "eval.env_kwargs.max_num_frames_per_episode": 300}
    return train(tmp_path_factory.mktemp("breakout"), "pixels", small)


def printed(*arguments):
    cli.load_commands()
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False).stdout


def decoded(path):
    """The pictures, and the length in seconds."""
    if Path(path).suffix == ".gif":
        with Image.open(path) as gif:
            frames = [
                (np.array(frame.convert("RGB"), int), frame.info["duration"])
                for frame in ImageSequence.Iterator(gif)
            ]
        return [picture for picture, _ in frames], sum(delay for _, delay in frames) / 1000
    with av.open(str(path)) as video:
        pictures = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode()]
        return pictures, video.duration / 1e6


def test_eval_gives_an_interval_and_counts_capped_episodes():
    run = train("run", "Painted-v0", {"eval.max_episode_steps": 6, "eval.episodes": 20})
    result = json.loads(printed("eval", run, "--json"))
    scores = result["scores"]
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert result["interval"] == pytest.approx(expected)
    assert result["human_normalised"] is None
    lengths = qfleet.evaluate(train("whole", "Painted-v0"), episodes=20).scores
    assert 0 < result["capped"] == sum(length > 6 for length in lengths) < 20


@pytest.mark.slow
def test_whole_games_have_a_human_normalised_score_even_under_a_short_cap(breakout):
    shutil.copytree(breakout, "run")
    saved = RunFolder("run").policy("best")
    protocol = saved.info.eval.model_copy(update={"env_kwargs": {}, "max_episode_steps": 5000})
    info = saved.info.model_copy(update={"eval": protocol})
    RunFolder("run").write_policy("best", replace(saved, info=info))
    result = qfleet.evaluate("run", episodes=1)
    assert (result.capped, result.not_normalised) == (0, None)
    assert result.human_normalised.mean == pytest.approx((result.mean - 1.7) / (30.5 - 1.7))
    text = printed("eval", "run", "--episodes", 1)
    assert "dqn_zoo" in text
    assert "The reference protocol differs: it has no sticky actions" in text


@pytest.mark.slow
def test_eval_states_the_protocol_and_does_not_normalise_games_that_were_cut_short(breakout):
    result = qfleet.evaluate(breakout, episodes=2)
    assert result.human_normalised is None
    assert result.capped == 2  # by ALE's own frame cap, long before eval.max_episode_steps
    text = printed("eval", breakout, "--episodes", 2)
    for fact in ("sticky_actions=0.25", "epsilon=1.0", "max_frames=300", "2 capped"):
        assert fact in text
    assert "Human     none, because games are cut off after 300 frames" in text


@pytest.mark.slow
def test_an_atari_command_ends_with_nothing_on_standard_error(breakout, command):
    result = command("eval", breakout, "--episodes", 1)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_atari_games_spread_over_the_cores_and_score_the_same(breakout, monkeypatch):
    alone, threads, step = qfleet.evaluate(breakout, episodes=9, envs=1), set(), AtariGame.step

    def watched_step(game, action):
        threads.add(threading.current_thread())
        return step(game, action)

    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(AtariGame, "step", watched_step)
    assert qfleet.evaluate(breakout, episodes=9, envs=8) == alone
    assert len(threads) == 2
    assert len(set(alone.scores)) > 1


@pytest.mark.slow
def test_a_failure_in_one_thread_of_an_evaluation_ends_the_others(breakout, monkeypatch):
    resets, reset = [], AtariGame.reset

    def fail_once(game, seed):
        resets.append(seed)
        if len(resets) == 2:
            raise RuntimeError("Broken.")
        return reset(game, seed=seed)

    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(AtariGame, "reset", fail_once)
    with pytest.raises(RuntimeError, match="Broken"):
        qfleet.evaluate(breakout, episodes=200, envs=8)
    assert len(resets) < 50


@pytest.mark.parametrize("name", ["clips/a.mp4", "a.gif"])
def test_a_video_shows_every_step_of_evaluations_episodes(painted, name):
    scores = qfleet.evaluate(painted, episodes=3, seed=5).scores
    assert qfleet.play(painted, name, episodes=3, seed=5).scores == scores
    reds = [20 * step for score in scores for step in range(int(score) + 1)]
    pictures, seconds = decoded(name)
    colours = np.array([picture[16, 16] for picture in pictures])
    assert colours == pytest.approx(np.array([(red, 40, 200) for red in reds]), abs=5)
    assert seconds == pytest.approx(len(reds) / 10)


def test_a_video_is_cut_at_its_limit_and_the_scores_are_not(painted, caplog):
    text = printed("play", painted, "--video", "a.gif", "--episodes", 4, "--max-seconds", 0.5)
    assert len(decoded("a.gif")[0]) == 5
    assert caplog.text.count("reached --max-seconds") == 1
    assert text == printed("play", painted, "--episodes", 4) + "Video: a.gif\n"
    assert f"Episode 4: score {qfleet.evaluate(painted, episodes=4).scores[3]:g}\n" in text


def test_a_gif_is_exact_and_keeps_time_at_a_rate_that_browsers_show():
    pictures = np.zeros((120, 8, 8, 3), np.uint8)
    for step, picture in enumerate(pictures):
        picture[step % 8, step % 5] = (255, step, 7)
    with open_video(Path("a.gif"), fps=120) as video:
        for picture in pictures:
            video.add(picture)
    shown, seconds = decoded("a.gif")
    assert len(shown) <= 50
    assert seconds == pytest.approx(1, abs=0.02)
    assert all((picture == pictures[picture[..., 1].max()]).all() for picture in shown)


def test_a_gif_has_more_colours_than_one_palette_and_the_size_of_its_first_picture():
    pictures = np.random.default_rng(0).integers(256, size=(3, 8, 32, 3), dtype=np.uint8)
    with open_video(Path("a.gif"), fps=30) as video:
        for picture in (*pictures, np.full((40, 9, 3), 77, np.uint8)):
            video.add(picture)
    shown, seconds = decoded("a.gif")
    assert np.array_equal(shown[:3], pictures)
    assert shown[3] == pytest.approx(np.full((8, 32, 3), 77), abs=1)
    assert seconds == pytest.approx(4 / 30, abs=0.01)


def test_a_gif_chooses_a_palette_for_each_picture_that_has_too_many_colours():
    ramp = np.stack([*np.mgrid[:64, :64], np.zeros((64, 64))], -1).astype(np.uint8)
    pictures = [ramp, 255 - ramp, ramp]
    with open_video(Path("a.gif"), fps=10) as video:
        for picture in pictures:
            video.add(picture)
    assert np.abs(np.array(decoded("a.gif")[0]) - pictures).mean() < 2


def test_an_environment_that_takes_no_render_mode_is_filmed_all_the_same():
    (steps,) = qfleet.play(train("run", "AlwaysPainted-v0"), "a.gif").scores
    assert len(decoded("a.gif")[0]) == steps + 1


def test_eval_and_play_run_a_strangers_code_only_with_trust(monkeypatch):
    Path("painted_factory.py").write_text(
        f"from {__name__} import Painted\nmake = lambda: Painted()"
    )
    run = train("run", "painted_factory:make")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another-home").resolve()))
    for command, answer in (("eval", "Mean"), ("play", "Episode 1")):
        with pytest.raises(qfleet.BadInputError, match="--trust"):
            printed(command, run)
        assert printed(command, run, "--trust").startswith(answer)


def test_a_table_plays_on_film():
    qfleet.solve("FrozenLake-v1", out="table", env_kwargs={"is_slippery": False})
    assert qfleet.play("table", "lake.gif").scores == [1]
    pictures, _ = decoded("lake.gif")
    assert len(pictures) == 7  # the start, and the six moves of the shortest path
    assert all((before != after).any() for before, after in pairwise(pictures))


@pytest.mark.slow
def test_atari_is_filmed_in_colour_at_its_own_size(breakout):
    assert qfleet.play(breakout, "a.mp4").scores == qfleet.evaluate(breakout, episodes=1).scores
    pictures, seconds = decoded("a.mp4")
    assert pictures[-1].shape == (210, 160, 3)
    assert pictures[-1][59, 80] == pytest.approx((200, 72, 72), abs=25)  # the top row of bricks
    assert seconds == pytest.approx(len(pictures) / 15, abs=0.01)


@pytest.mark.slow
def test_the_colour_screen_stays_in_step_through_sticky_actions_resets_and_wrappers():
    settings = atari_scores.game_settings(EnvConfig(id="ALE/Breakout-v5"))
    unshrunk = {"img_height": 210, "img_width": 160, "maxpool": False}
    game = make_env(EnvConfig(id="ALE/Breakout-v5", kwargs=unshrunk))
    env = gym.wrappers.TransformAction(game, lambda action: 3 - action, None)
    env, rng = with_colour_screen(env, settings | unshrunk), np.random.default_rng(0)
    for seed in (1, 2):
        (frame, _), over, steps = env.reset(seed=seed), False, 0
        while not over:
            assert np.abs(env.render() @ [0.299, 0.587, 0.114] - frame).max() < 2
            frame, _, over, _, _ = env.step(int(rng.integers(4)))
            steps += 1
        assert steps > 100


def test_an_environment_without_a_picture_is_refused_and_an_old_video_is_kept():
    run = train("run", "Painted-v0", {"env.kwargs.blank": True})
    Path("a.mp4").write_text("old")
    with pytest.raises(qfleet.BadInputError, match="gives no picture"):
        qfleet.play(run, "a.mp4")
    assert sorted(path.name for path in Path().iterdir()) == ["a.mp4", "run"]
    assert Path("a.mp4").read_text() == "old"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"video": "a.avi"}, r"\.mp4 or \.gif"),
        ({"video": "a.mp4"}, r'pip install "\.\[video\]"'),
        ({"max_seconds": float("nan")}, "--max-seconds nan"),
        ({"episodes": 0}, "episodes=0"),
        ({"seed": -1}, "seed=-1"),
    ],
)
def test_bad_input_and_a_missing_extra_are_named(painted, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(qfleet.BadInputError, match=message):
        qfleet.play(painted, **options)
