"""A resumed run takes from itself whatever the user does not name."""

import pytest

import qfleet
from qfleet.runs.folder import RunFolder
from qfleet.settings import presets

SHORT = ["stop.env_steps=40", "eval.episodes=1"]


def train(source, *overrides):
    return qfleet.train(source, [*SHORT, *overrides], out="run", serial=True, progress=False)


@pytest.mark.parametrize("source", ["cartpole", "CartPole-v1"])
def test_a_preset_that_has_changed_since_does_not_change_or_strand_a_run(source, monkeypatch):
    train(source, "exploration.epsilon.end=1")
    before, text = RunFolder("run").config(), presets.text
    later = "\nenv.frame_stack: 2\nenv.kwargs: {sutton_barto_reward: true}\nlearner.gamma: 0.5\n"
    monkeypatch.setattr(presets, "text", lambda name: text(name) + later * (name == "vector"))
    status = train(source, "exploration.epsilon.end=1", "stop.env_steps=80")
    assert (status.restored_updates, status.env_steps) == (0, 80)
    assert RunFolder("run").config().model_copy(update={"stop": before.stop}) == before
    if source == "cartpole":
        assert any(
            "keeps its own" in each and "learner.gamma=0.99" in each for each in status.notices
        )


def test_an_override_that_is_left_out_stays_and_one_that_is_named_counts():
    train("cartpole", "seed=3", "learner.max_gradient_norm=2")
    train("cartpole", "stop.env_steps=80", "learner.loss=huber")
    config = RunFolder("run").config()
    assert (config.seed, config.learner.max_gradient_norm, config.learner.loss) == (3, 2, "huber")
    with pytest.raises(qfleet.BadInputError, match=r"seed=4 \(the run has 3\)"):
        train("cartpole", "seed=4")


def test_naming_another_preset_names_all_that_it_holds():
    train("cartpole")
    for source in ("CartPole-v1", "vector"):
        with pytest.raises(qfleet.BadInputError, match=r"cannot be resumed with .*network\.hidden"):
            train(source, "env.id=CartPole-v1")
    assert train("run/config.yaml", "stop.env_steps=80").preset == "cartpole"
