"""Each kind of observation is learned, evaluated and exported."""

import numpy as np
import onnxruntime
import pytest
import torch

import qfleet
from qfleet.results import exporting
from qfleet_core import encoding
from qfleet_core.serving import Served
from quizzes import CNN, FORMS, train


def played_by_onnx(path, env, leaves, episodes=12):
    session = onnxruntime.InferenceSession(path)
    ports = {port.name: port for port in session.get_inputs()}
    dtypes = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64}
    scores = []
    for seed in range(episodes):
        (observation, info), over, feed = env.reset(seed=seed), False, {}
        if "history" in ports:
            feed["history"] = np.zeros((1, *ports["history"].shape[1:]), np.float32)
        while not over:
            for leaf in leaves:
                values = encoding.pick(observation, leaf).reshape(1, *leaf.shape)
                feed[leaf.name] = values.astype(dtypes[ports[leaf.name].type])
            if "action_mask" in ports:
                feed["action_mask"] = np.array([info["action_mask"]], bool)
            action, _, *later = session.run(None, feed)
            feed |= {"history": later[0]} if later else {}
            observation, reward, over, _, info = env.step(action[0])
        scores.append(reward.item())
    return scores


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=[pytest.mark.slow] * (form != "dict")) for form in FORMS]
)
def test_a_space_is_learned_evaluated_and_exported(form):
    """Stacked, so that the answer needs the frame before. Every other form has masks too."""
    masks = list(FORMS).index(form) % 2 == 1
    network = CNN if form in ("channels-first", "channels-last", "dict") else {}
    settings = {"env.frame_stack": 2, "network.hidden": [32], "stop.env_steps": 800}
    train(network, settings, form=form, delay=True, masks=masks)
    assert qfleet.evaluate("run", episodes=30).scores == [1.0] * 30
    qfleet.export("run", "policy.onnx")
    leaves = qfleet.load_policy("run").info.spec.leaves
    assert played_by_onnx("policy.onnx", qfleet.make_env("run"), leaves) == [1.0] * 12


def test_an_image_in_a_dict_stays_bytes_and_reaches_the_convolutions():
    train(CNN, {"stop.env_steps": 64}, form="dict", masks=True)
    policy = qfleet.load_policy("run")
    assert policy.info.spec.frame_bytes == 2 * 4 + 25 + 4 + 3
    weights = policy._agent.network.state_dict().values()
    assert [tuple(each.shape) for each in weights if each.dim() == 4] == [(4, 1, 3, 3)]


@pytest.mark.slow
def test_every_network_option_is_exported():
    options = {"kind": "impala", "impala_width": 1, "spectral_norm": True, "pool_size": 2}
    options |= {"layer_norm": True, "dueling": True, "noisy": True, "quantiles": 4, "hidden": [8]}
    train({"network": options, "stop.env_steps": 16}, form="channels-last")
    done = qfleet.export("run", "policy.onnx")
    image = np.random.default_rng(0).random((1, 7, 5, 3), np.float32)
    (q,) = onnxruntime.InferenceSession(done.path).run(["q_values"], {"observation": image})
    assert q[0] == pytest.approx(qfleet.load_policy("run").q_values(image[0]), abs=1e-5)
    assert b"/qfleet_core/" not in done.path.read_bytes()


@pytest.mark.slow
def test_centring_and_frame_differences_are_exported():
    options = {"kind": "cnn", "convolutions": [[4, 3, 1]]}
    options |= {"centre_images": True, "frame_differences": True}
    settings = {"env.frame_stack": 2, "replay.warmup_transitions": 32, "stop.env_steps": 256}
    train({"network": options} | settings, form="channels-last")
    policy, done = qfleet.load_policy("run"), qfleet.export("run", "policy.onnx")
    assert policy._agent.network.readers.each[0].mean.any()
    stack = np.random.default_rng(0).random((2, 7, 5, 3), np.float32)
    inputs = {"observation": stack[1:], "history": stack[:1].reshape(1, 1, -1)}
    (q,) = onnxruntime.InferenceSession(done.path).run(["q_values"], inputs)
    assert q[0] == pytest.approx(policy.q_values(stack), abs=1e-5)


def test_a_planned_table_is_exported():
    solution = qfleet.solve("FrozenLake-v1", out="run")
    session = onnxruntime.InferenceSession(qfleet.export("run", "table.onnx").path)
    (actions,) = session.run(["action"], {"observation": np.arange(16)})
    assert actions.tolist() == solution.policy.tolist()


def test_a_binned_table_is_exported():
    qfleet.solve("CartPole-v1", "q-learning", episodes=1, bins=3, out="run")
    assert qfleet.export("run", "table.onnx").largest_difference == 0


@pytest.mark.slow
def test_a_graph_that_disagrees_with_the_policy_is_not_written(monkeypatch, tmp_path):
    def skewed(saved):
        served = Served(saved)
        served.q.actions[-1].bias.add_(torch.tensor([0, 0.01, 0]))
        return served

    train({"stop.env_steps": 16, "network.hidden": []})
    monkeypatch.setattr(exporting, "Served", skewed)
    with pytest.raises(qfleet.BadInputError, match="disagrees with the policy"):
        qfleet.export("run", "policy.onnx")
    assert not (tmp_path / "policy.onnx").exists()


@pytest.mark.parametrize(
    ("form", "observation", "message"),
    [
        ("channels-first", np.full((3, 7, 5), 0.5), "holds 0.5, but its space is whole numbers"),
        ("channels-first", np.full((3, 7, 5), 256), "holds 256"),
        ("discrete", 2, "its states are -1 to 1"),
        ("discrete", 0.5, "not a state"),
        ("multi-discrete", [5, 2], "its states are -1 to 1"),
        ("tuple", (0, [np.nan]), "NaN"),
        ("dict", {"camera": np.zeros((5, 5))}, "observation.more.pair.0 is missing"),
        ("list", "ab", "should be numbers"),
    ],
)
def test_a_policy_refuses_what_is_not_in_its_space(form, observation, message):
    train({"stop.env_steps": 1, "eval.episodes": 1}, form=form)
    with pytest.raises(qfleet.BadInputError, match=message):
        qfleet.load_policy("run").act(observation)
