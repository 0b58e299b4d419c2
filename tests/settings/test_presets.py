import math
import runpy
import sys
from pathlib import Path

import pytest

import qfleet
from qfleet.settings import presets
from qfleet.settings.sources import load_config, preset_config

ROOT = Path(__file__).parent.parent

BRIEF = {
    "actors.count": 1,
    "actors.envs_per_actor": 2,
    "actors.threads": 1,
    "actors.chunk_steps": 4,
    "replay.capacity": 1000,
    "replay.warmup_transitions": 32,
    "replay.samples_per_insert": 1,
    "learner.batch_size": 4,
    "learner.prefetch_batches": 1,
    "learner.threads": 1,
    "eval.episodes": 1,
    "eval.max_episode_steps": 3,
    "stop.env_steps": 48,
    "metrics.port": None,
}
EXTRAS = {
    "btr": {"actors.device": "cpu", "actors.count": 2},
    "pixels": {"env.id": "ALE/Pong-v5", "env.frame_stack": 4},
    "vector": {"env.id": "CartPole-v1"},
}
OPTIONAL_MODULES = {"minatar": "minatar", "lunarlander": "Box2D"}


def run_script(monkeypatch, path, *arguments):
    monkeypatch.setattr(sys, "argv", [path, *arguments])
    monkeypatch.syspath_prepend((ROOT / path).parent)
    runpy.run_path(str(ROOT / path), run_name="__main__")


@pytest.mark.parametrize("name", presets.names())
def test_every_preset_takes_updates_on_its_environment(name):
    if name in OPTIONAL_MODULES:
        pytest.importorskip(OPTIONAL_MODULES[name])
    status = qfleet.train(name, BRIEF | EXTRAS.get(name, {}), serial=True, progress=False)
    assert (status.state, status.env_steps, status.updates) == ("finished", 48, 4)
    assert math.isfinite(status.loss)
    assert status.gradient_norm > 0


@pytest.mark.parametrize("name", presets.names())
def test_every_preset_ends_by_itself_and_is_documented(name):
    assert preset_config(name).stop.env_steps
    assert f"| `{name}` |" in (ROOT / "docs/presets.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "mark"),
    [("cartpole", 475), ("acrobot", -100), ("mountaincar", -110), ("lunarlander", 200)],
)
def test_a_preset_stops_above_its_pass_mark_on_unchanged_rewards(name, mark):
    config = preset_config(name)
    assert presets.summary(name).endswith(f"Pass mark: {mark}.")
    assert config.stop.score > mark
    assert config.eval.episodes >= 50
    assert not config.env.kwargs


def test_minatar_keeps_to_the_benchmark_protocol():
    config = preset_config("minatar")
    assert config.stop.env_steps == 1_000_000
    assert (config.eval.epsilon, config.eval.max_episode_steps) == (0.01, 10_000)
    assert not config.env.kwargs


def test_pong_is_the_whole_game_without_sticky_actions():
    config = preset_config("pong")
    assert config.env.kwargs == {"repeat_action_probability": 0, "img_height": 42, "img_width": 42}
    assert (config.env.wrappers, config.eval.env_kwargs) == ((), {})
    assert config.eval.max_episode_steps == 27_000
    assert config.stop.score > 18


def test_btr_has_the_published_settings():
    config = load_config("btr")
    network, replay, learner = config.network, config.replay, config.learner
    assert config.actors.count * config.actors.envs_per_actor == 64
    assert (learner.batch_size, config.samples_per_insert) == (256, 4)
    assert learner.learning_rate.start == learner.learning_rate.end == 1e-4
    assert (learner.gamma, learner.n_step) == (0.997, 3)
    assert (learner.target_period_updates, learner.target_mix) == (500, 1)
    assert (replay.capacity, config.prioritised, replay.priority_exponent) == (2**20, True, 0.2)
    assert replay.importance_exponent.start == replay.importance_exponent.end == 0.45
    assert (learner.munchausen, learner.double) == (True, False)
    assert (learner.munchausen_temperature, learner.munchausen_scale) == (0.03, 0.9)
    assert (network.quantiles, network.noisy, network.dueling) == (8, True, True)
    assert (network.kind, network.impala_width) == ("impala", 2)
    assert (network.spectral_norm, network.pool_size) == (True, 6)
    assert config.stop.env_steps * 4 == 200_000_000


def test_btr_acts_on_a_share_of_a_gpu_and_says_that_it_is_unproven():
    actors = preset_config("btr").actors
    assert actors.device == "cuda"
    assert min(actors.count, actors.threads) > 1
    assert (actors.count + 1) * actors.gpu_fraction <= 0.5
    assert "Not trained to its published score" in presets.summary("btr")


def test_the_benchmark_reports_fresh_scores_and_counts_a_miss_as_a_miss(monkeypatch, capsys):
    arguments = "cartpole --serial --seeds 1 --first-seed 7 --set stop.env_steps=600 --out kept"
    run_script(monkeypatch, "benchmarks/presets.py", *arguments.split())
    printed = capsys.readouterr().out
    fresh = qfleet.evaluate("kept/cartpole-7", episodes=100)
    assert f"| 7 | {fresh.mean:.1f} | 600 |" in printed
    assert "0 of 1 seeds reached the pass mark of 475." in printed


def test_the_ablation_plots_and_tabulates_every_variant(monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    run_script(monkeypatch, "examples/ablation.py", "--seeds", "1", "--steps", "1200")
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    steps_balanced = {row[0][2:]: float(row[1]) for row in rows[4:8]}
    assert list(steps_balanced) == ["DQN", "No replay", "No target network", "No reward clipping"]
    assert all(8 <= steps <= 500 for steps in steps_balanced.values())
    assert Path("ablation.png").read_bytes().startswith(b"\x89PNG")
