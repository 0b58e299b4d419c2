"""A GPU is used or refused, and what lies on it is charged to it. The cards are stand-ins."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch

import qfleet
from qfleet.capacity import machine
from qfleet.capacity.plan import check_env, plan_local
from qfleet.settings.sources import load_config
from qfleet_core import gpus
from qfleet_core.sizing import GB
from qfleet_core.spec import Spec
from qfleet_learner import learner
from qfleet_learner.device import choose_device, gpu_slots
from qfleet_learner.learner import Learner


@pytest.fixture
def card(monkeypatch, tmp_path):
    """One card that the driver sees, beside a torch that cannot use it."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "DEVICE_FOLDER", tmp_path)
    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetCount"):
        monkeypatch.setattr(pynvml, name, lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("build", "fix"), [(None, "Install a CUDA build"), ("13.0", "CUDA 13. Upgrade the driver")]
)
@pytest.mark.parametrize(
    "start",
    [
        lambda: qfleet.train("cartpole", ["stop.env_steps=1"], out="run", serial=True),
        lambda: qfleet.train("cartpole", ["stop.env_steps=1"], out="run"),
        lambda: qfleet.check("cartpole"),
    ],
    ids=["serial", "local", "check"],
)
def test_a_card_that_torch_cannot_use_is_refused_with_the_fix(card, monkeypatch, start, build, fix):
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(qfleet.BadInputError, match=rf"device=auto.*{fix}.*learner\.device=cpu"):
        start()
    assert not Path("run").exists()


def test_a_learner_refuses_a_card_that_it_sees_or_was_granted(card, monkeypatch):
    with pytest.raises(qfleet.TrainingError, match=r"learner\.device=auto has a GPU, but torch"):
        choose_device("auto")
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=pynvml.NVMLError(12)))
    assert choose_device("auto").type == "cpu"
    with pytest.raises(qfleet.TrainingError):
        choose_device("auto", granted_gpu=True)
    Path("nvidia0").touch()  # as in a container that lacks the driver's libraries
    with pytest.raises(qfleet.TrainingError):
        choose_device("auto")


@pytest.mark.parametrize(
    ("visible", "seen"),
    [
        ("", False),
        ("-1", False),
        ("NoDevFiles", False),
        ("1", False),
        ("0,1", True),
        ("GPU-a", True),
    ],
)
def test_cuda_visible_devices_decides_whether_a_card_counts(card, monkeypatch, visible, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.has_card() == seen


def planned(*overrides):
    config = load_config("dqn", overrides)
    return plan_local(config, check_env(config), serial=False)


def test_the_cpu_may_be_chosen_beside_such_a_card(card):
    assert not planned("learner.device=cpu").sizes.learner_has_gpu
    assert choose_device("cpu").type == "cpu"


def test_the_cache_is_charged_to_the_card_and_not_to_the_host(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    properties = SimpleNamespace(total_memory=48 * GB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 16 * GB)
    large = ("replay.capacity=4e6", "learner.cache_gb=40")
    assert planned(*large).role_bytes["learner"] < 4 * GB
    with pytest.raises(qfleet.BadInputError, match="is free"):
        planned(*large, "learner.device=cpu")
    with pytest.raises(qfleet.BadInputError, match=r"cache_gb=48 takes 48\.0 GB of the GPU's"):
        planned(*large, "learner.cache_gb=48")


def test_a_learner_refuses_a_cache_beyond_what_is_free_on_its_card(monkeypatch):
    config = load_config("dqn", ["learner.cache_gb=4"])
    spec = check_env(config).spec
    monkeypatch.setattr(learner, "choose_device", lambda *_: torch.device("cuda"))
    for name in ("build_network", "UpdateStep", "torch.Generator"):
        monkeypatch.setattr(f"{learner.__name__}.{name}", mock.Mock())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (3 * GB, 8 * GB))
    with pytest.raises(qfleet.TrainingError, match=r"takes 4\.0 GB .* room for 3\.0 GB"):
        Learner(config, spec)


@pytest.mark.parametrize(
    ("preset", "free_gb", "least_gb", "most_gb"),
    [
        ("apex", 23, 17.2, 21),  # an L4, and two million transitions of 8.6 kB
        ("apex", 8, 4, 6),
        ("apex", 2, 0, 0),
        ("btr", 16, 7.9, 8),  # its actors are on the card too
    ],
)
def test_the_cache_takes_a_cards_free_memory_less_a_reserve(
    monkeypatch, preset, free_gb, least_gb, most_gb
):
    config, spec = load_config(preset), Spec((84, 84), "uint8", 4, 18, scale=1 / 255)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gb * GB, 80 * GB))
    cached_gb = gpu_slots(config, spec) * config.chunk_frames * 84 * 84 / GB
    assert least_gb <= cached_gb <= most_gb
