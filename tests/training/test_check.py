"""`qfleet check` measures, forecasts, and leaves nothing behind."""

import shutil
from pathlib import Path

import pytest

import qfleet
from qfleet.settings.sources import load_config
from qfleet.training.forecast import Speeds, forecast

SPEEDS = Speeds(
    actor_env_steps_per_second=100,
    learner_samples_per_second=2000,
    learner_device="cpu",
    learner_threads=1,
)
RUN = {
    "env.id": "CartPole-v1",
    "replay": {"samples_per_insert": 8, "warmup_transitions": 1000},
    "stop.env_steps": 11_000,
    "cost": {"dollars_per_hour": 36, "dollars_per_actor_hour": 18},
}


@pytest.mark.parametrize(
    ("actors", "cores", "bottleneck", "seconds"),
    [
        (2, 64, "actors", 11_000 / 200),
        (5, 64, "learner", 1000 / 500 + 10_000 / 250),
        (5, 2, "cores", 1000 / 200 + 10_000 * (1 / 100 + 1 / 250) / 2),
    ],
)
def test_the_slowest_side_sets_the_time_and_the_cost(actors, cores, bottleneck, seconds):
    ahead = forecast(load_config(RUN, {"actors.count": actors}), SPEEDS, cores)
    assert (ahead.bottleneck, ahead.suggested_actors) == (bottleneck, 3)
    assert ahead.seconds == pytest.approx(seconds)
    assert ahead.dollars == pytest.approx(seconds * (0.01 + 0.005 * actors))


def test_the_first_stop_limit_ends_the_forecast():
    assert forecast(load_config(RUN, ["stop.dollars=0.15"]), SPEEDS, 8).seconds == pytest.approx(10)
    assert forecast(load_config(RUN, ["stop.env_steps=null"]), SPEEDS, 8).dollars is None


def test_a_slow_environment_is_seen_to_be_slow():
    slow = {"env": {"id": "worlds:Sleeping-v0", "kwargs": {"seconds": 0.01}}}
    small = {"actors": {"envs_per_actor": 1, "chunk_steps": 4}, "learner.threads": 1}
    checkup = qfleet.check(slow, small, seconds=0.3)
    assert 0 < checkup.speeds.actor_env_steps_per_second < 130  # a step sleeps for 10 ms


@pytest.mark.slow
def test_the_command_describes_the_run_and_writes_nothing(command, tmp_path, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "own_environment"
    shutil.copytree(example, "mine", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    before = set(tmp_path.rglob("*"))
    done = command("check", "mine/config.yaml", "cost.dollars_per_hour=1", "--seconds", "0.1")
    assert done.returncode == 0, done.stderr
    for fact in ("observation.parcel [2]: 6 categories", "0 to 5, masked", "courier.py", "about $"):
        assert fact in done.stdout
    assert set(tmp_path.rglob("*")) == before


def test_evaluation_kwargs_that_change_the_spaces_are_refused():
    with pytest.raises(qfleet.BadInputError, match="changes the spaces"):
        qfleet.check("quizzes:Quiz", ["eval.env_kwargs.form=list"])


def test_the_suggested_actors_leave_the_learner_as_the_bottleneck():
    speeds = SPEEDS.model_copy(update={"learner_samples_per_second": 7900})
    ahead = forecast(load_config(RUN, ["actors.count=auto"]), speeds, 64)
    assert (ahead.actors, ahead.bottleneck) == (10, "learner")
