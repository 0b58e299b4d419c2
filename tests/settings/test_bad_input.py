"""Bad input is refused at once, by name, with the fix."""

import os
from pathlib import Path

import numpy as np
import pytest

import qfleet
from worlds import World, world


@world
class WrongShape(World):
    def observe(self):
        return np.zeros(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cartpole learner.gama=0.9", "learner.gama is not a setting. Did you mean learner.gamma?"),
        ("CartPol-v1", "Did you mean CartPole-v1?"),
        ("cartpole learner.gamma=1.5", "learner.gamma=1.5: should be less than or equal to 1"),
        ("Pendulum-v1", "Pendulum-v1 has continuous actions"),
        ("cartpole learner.device=cuda", "Set learner.device=cpu"),
        ("apex replay.capacity=1e13", "Set replay.capacity="),
    ],
)
def test_the_command_exits_2_with_one_line_before_ray_is_imported(
    arguments, message, command, tmp_path_factory
):
    trap = tmp_path_factory.mktemp("trap")
    (trap / "ray.py").write_text("import os; os._exit(77)")
    path = os.pathsep.join([str(trap), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = command("train", *arguments.split(), env=environment)
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not any(Path().iterdir())


def refusal(config, *overrides):
    with pytest.raises(qfleet.BadInputError) as caught:
        qfleet.train(config, ["stop.env_steps=1", *overrides], out="run", serial=True)
    assert not Path("run").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cartpol", "Did you mean cartpole?"),
        ("ALE/Pongg-v5", "Did you mean ALE/Pong-v5?"),
        ("absent.yaml", "absent.yaml does not exist"),
        ("~nobody-at-all/my.yaml", "does not exist"),
        pytest.param("x" * 5000, "cannot be read", id="a name too long"),
        ("absent_module:Env-v0", "importing absent_module failed"),
        ("vector", "env.id is missing"),
        ("WrongShape-v0", "observation has shape (2,), but its space has shape (1,)"),
        ("cartpole preset=apx", "Did you mean apex?"),
        ("cartpole gamma=0.9", "Did you mean learner.gamma?"),
        ("cartpole exploration.epsilon.ned=0", "Did you mean exploration.epsilon.end?"),
        ("cartpole learner.optimizer=sgd", "Did you mean learner.optimiser?"),
        ("cartpole learner.xyzzy=sgd", "learner.xyzzy is not a setting. `qfleet presets"),
        ("cartpole learner.batch=8", "Did you mean learner.batch_size?"),
        ("cartpole leaner.gama=0.9", "Did you mean learner.gamma?"),
        ("cartpole seed", "'seed' is not an override"),
        ("cartpole .=1", "is not a setting"),
        ("cartpole learner=3", "learner=3: should be a section"),
        ("cartpole learner.gamma=.nan", "learner.gamma=nan: should be a finite number"),
        ("cartpole learner.n_step=true", "learner.n_step=true: should be a number"),
        ("cartpole learner.n_step=256", "learner.n_step=256: should be less than or equal to 255"),
        ("cartpole learner.learning_rate=0", "learner.learning_rate=0: should be greater than 0"),
        ("cartpole learner.learning_rate.end=0", "needs start, end and env_steps"),
        ("cartpole network.hidden=64", "network.hidden=64: should be a list"),
        ("cartpole network.hidden=[8,0]", "network.hidden=[8, 0]: 0 should be greater"),
        ("cartpole network.hidden=[8,", "is not valid YAML"),
        ("cartpole network.hidden=[1e7,1e7]", "the network takes about 400,000"),
        ("cartpole network.hidden=[1e18,1e18]", "The network cannot be built"),
        ("cartpole network.kind=cnn", "network.kind=cnn needs images"),
        (
            "cartpole network.spectral_norm=true",
            "=true would have no effect: it needs network.kind",
        ),
        ("cartpole env.kwargs.wind=1", "unexpected keyword argument 'wind'"),
        ("cartpole env.life_loss_ends_return=true", 'needs info["lives"]'),
        ("cartpole replay.capacity=10", "is above replay.capacity=10"),
        ("cartpole replay.memory_gb=9e4", "replay.memory_gb=90000 is more than"),
        ("worlds:Drift-v0 network.convolutions=[[8,7,1]]", "do not fit images of shape (6, 6)"),
        ("worlds:Drift-v0 network.convolutions=[[8,3]]", "should be [channels, kernel, stride]"),
        ("worlds:Drift-v0 env.kwargs.side=0", "has empty observations"),
        ("atari env.clip_rewards=false", "Set network.scale_values=true or network.bins=null"),
        ("atari learner.target_period_updates=2000", "would have actors lag 66,667 updates"),
        ("apex env.kwargs.stack_num=2", "Use env.frame_stack"),
        ("apex env.kwargs.repeat_action_probability=25", "should be a number from 0 to 1"),
    ],
)
def test_a_refusal_names_the_fault(arguments, message):
    assert message in refusal(*arguments.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "should hold key: value pairs"),
        (b"- cartpole", "should hold key: value pairs"),
        (b"preset: cartpole\nseed: 1\nseed: 2", "my.yaml, line 3 is not valid YAML"),
        (b"preset: cartpole\nlearner:\n\tgamma: 1", "my.yaml, line 3 is not valid YAML"),
        (b"preset: cartpole\nleaner:", "Did you mean learner?"),
        (b"\x89PNG\r\n", "my.yaml is not valid YAML"),
        (b"learner:\n\tgamma: 1", "Indent with spaces, not tabs"),
        (b"seed: !!bool 3", "my.yaml is not valid YAML"),
        (b"seed: {{ seed }}", "my.yaml"),
    ],
)
def test_a_broken_file_is_named(content, message):
    Path("my.yaml").write_bytes(content)
    assert message in refusal("my.yaml")


def test_a_run_folder_given_as_the_config_points_to_its_file():
    Path("old").mkdir()
    Path("old/config.yaml").touch()
    assert "Did you mean old/config.yaml?" in refusal("old")
