import math
import re
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import qfleet
from qfleet.results import atari_scores
from qfleet.settings import presets
from qfleet.settings.sources import preset_config

ROOT = Path(__file__).parents[2]
PAGE = " ".join((ROOT / "docs/presets.md").read_text(encoding="utf-8").replace("−", "-").split())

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
LARGE = {"apex", "atari", "btr", "dqn", "pixels"}
OPTIONAL_MODULES = {"minatar": "minatar", "lunarlander": "Box2D"}


def run_script(monkeypatch, path, *arguments):
    monkeypatch.setattr(sys, "argv", [path, *arguments])
    monkeypatch.syspath_prepend((ROOT / path).parent)
    runpy.run_path(str(ROOT / path), run_name="__main__")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in LARGE)) for n in presets.names()]
)
def test_every_preset_takes_updates_on_its_environment(name):
    if name in OPTIONAL_MODULES:
        pytest.importorskip(OPTIONAL_MODULES[name])
    status = qfleet.train(name, BRIEF | EXTRAS.get(name, {}), serial=True, progress=False)
    assert (status.state, status.env_steps, status.updates) == ("finished", 48, 4)
    assert math.isfinite(status.loss)
    assert status.gradient_norm > 0


@pytest.mark.slow
def test_the_atari_preset_resumes_lends_and_exports():
    qfleet.train("atari", BRIEF, out="run", serial=True, progress=False)
    longer = BRIEF | {"stop.env_steps": 64}
    status = qfleet.train("atari", longer, out="run", serial=True, progress=False)
    assert (status.restored_updates, status.updates) == (4, 8)
    assert qfleet.export("run", "policy.onnx").largest_difference < 1e-4
    borrower = BRIEF | {"env.id": "ALE/Breakout-v5"}
    qfleet.train("dqn", borrower, out="next", from_run="run", serial=True, progress=False)
    assert qfleet.load_policy("next").info.spec.frame_shape == (64, 64)
    with pytest.raises(qfleet.BadInputError, match=r"learner\.optimiser=adam"):
        qfleet.train("atari", longer | {"learner.optimiser": "adam"}, out="run", serial=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "drowned"), [({}, False), ({"learner.adam_epsilon": 1.5e-4}, True)]
)
def test_dopamines_epsilon_drowns_dqns_gradients_and_the_advice_says_so(change, drowned):
    short = {"replay": {"warmup_transitions": 500, "capacity": 5000}, "stop.env_steps": 2600}
    short |= {"env.id": "ALE/Breakout-v5", "eval.episodes": 0, "learner.threads": 1}
    status = qfleet.train("dqn", short | change, serial=True, progress=False)
    advice = status.model_copy(update={"state": "running"}).advice
    assert ("lower learner.adam_epsilon" in advice) == drowned


@pytest.mark.parametrize("name", presets.names())
def test_every_preset_ends_by_itself_and_is_documented(name):
    assert preset_config(name).stop.env_steps
    assert f"| `{name}` |" in PAGE


@pytest.mark.parametrize("name", ["cartpole", "acrobot", "mountaincar", "lunarlander"])
def test_a_preset_stops_above_gymnasiums_own_pass_mark_on_unchanged_rewards(name):
    config = preset_config(name)
    mark = gym.spec(config.env.id).reward_threshold
    assert presets.summary(name).endswith(f"Pass mark: {mark:g}.")
    assert re.search(rf"\| `{name}` \|[^|]+\| {mark:g} \|", PAGE)
    assert config.stop.score > mark
    assert config.eval.episodes >= 50
    assert not config.env.kwargs


def test_minatar_is_played_as_the_page_says():
    config = preset_config("minatar")
    assert f"game, in {config.stop.env_steps / 1e6:g}M frames" in PAGE
    assert f"played at ε = {config.eval.epsilon}, with MinAtar's default sticky" in PAGE
    assert f"capped at {config.eval.max_episode_steps:,} steps" in PAGE
    assert not config.env.kwargs


def test_pong_stops_above_its_pass_mark_on_games_that_compare_with_published_ones():
    config = preset_config("pong")
    (mark,) = re.findall(r"Pass mark: (\d+)", presets.summary("pong"))
    assert config.stop.score > int(mark)
    assert f"without sticky actions | {mark} |" in PAGE
    assert "{img_width}×{img_height} frames".format(**config.env.kwargs) in PAGE
    assert not config.eval.env_kwargs
    assert atari_scores.reference(config.env, config.eval.max_episode_steps).caveat is None


@pytest.mark.parametrize("name", ["dqn", "apex", "btr"])
def test_an_atari_preset_has_the_parts_that_the_page_names_and_no_others(name):
    config = preset_config(name)
    network, learner = config.network, config.learner
    recipe = re.findall(rf"\| `{name}` \| ([^|]+)", PAGE)[-1]
    parts = {
        "an ε for each environment": config.exploration.kind == "ladder",
        "Impala": network.kind == "impala",
        "spectral norm": network.spectral_norm,
        "pooling": network.pool_size,
        "IQN": network.quantiles,
        "noisy": network.noisy,
        "dueling": network.dueling,
        "prioritised": config.prioritised,
        "double": learner.double,
        "Munchausen": learner.munchausen,
    }
    assert {part for part, on in parts.items() if on} == {p for p in parts if p in recipe}


def test_btr_acts_on_a_share_of_a_gpu_and_says_that_it_is_unproven():
    actors = preset_config("btr").actors
    assert f"Its {actors.count * actors.envs_per_actor} environments" in PAGE
    assert actors.device == "cuda"
    assert min(actors.count, actors.threads) > 1
    assert (actors.count + 1) * actors.gpu_fraction <= 0.5
    assert "Not trained to its published score" in presets.summary("btr")


@pytest.mark.slow
def test_the_benchmark_reports_fresh_scores_and_counts_a_miss_as_a_miss(monkeypatch, capsys):
    arguments = "cartpole --serial --seeds 1 --first-seed 7 --set stop.env_steps=600 --out kept"
    run_script(monkeypatch, "benchmarks/presets.py", *arguments.split())
    printed = capsys.readouterr().out
    fresh = qfleet.evaluate("kept/cartpole-7", episodes=100)
    assert f"| 7 | {fresh.mean:.1f} | 600 |" in printed
    assert "0 of 1 seeds reached the pass mark of 475." in printed


@pytest.mark.slow
def test_the_ablation_shows_that_dqn_needs_each_of_its_three_parts(monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    run_script(monkeypatch, "examples/ablation.py", "--seeds", "1", "--steps", "12000")
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    steps_balanced = {row[0][2:]: float(row[1]) for row in rows[4:8]}
    whole = steps_balanced.pop("DQN")
    assert list(steps_balanced) == ["No replay", "No target network", "No reward clipping"]
    assert 2 * max(steps_balanced.values()) < whole <= gym.spec("CartPole-v1").max_episode_steps
    assert Path("ablation.png").read_bytes().startswith(b"\x89PNG")
