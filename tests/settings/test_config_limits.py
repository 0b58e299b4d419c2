"""YAML past the stated limits is refused before any value is built."""

from pathlib import Path
from unittest import mock

import pytest
from ruamel.yaml import YAML

from qfleet.runs.folder import RunFolder
from qfleet.settings.sources import load_config
from qfleet_core import config_text
from qfleet_core.errors import BadInputError


def layered(levels, uses):
    """Anchors, each of which uses the one before so many times."""
    layers = (f"&a{i} [{', '.join([f'*a{i - 1}'] * uses)}]" for i in range(1, levels))
    return f"[&a0 x, {', '.join(layers)}]"


EXCESSES = {
    "aliases": (layered(12, 9), "aliases that repeat more than 100,000 characters"),
    "a long alias": (f"[&a {'x' * 60_000}, *a, *a]", "aliases that repeat"),
    "a loop": ("&a [*a]", r"alias \*a inside its own anchor"),
    "a flat list": (f"[{'1,' * 490_000}]", "more than 20,000 keys and values"),
    "brackets": ("[" * 100_000, "more than 32 levels"),
    "depth by aliases": (layered(40, 1), "more than 32 levels"),
    "size": ("x" * 1_000_001, "larger than 1 MB"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_a_file_and_an_override_are_refused_unbuilt_in_a_short_message(name):
    value, message = EXCESSES[name]
    Path("my.yaml").write_text(f"env.kwargs.a: {value}")
    for given in (["my.yaml"], [{}, [f"env.kwargs.a={value}"]]):
        with (
            mock.patch.object(YAML, "load", side_effect=AssertionError),
            pytest.raises(BadInputError, match=message) as caught,
        ):
            load_config(*given)
        assert len(str(caught.value)) < 300


@pytest.mark.parametrize("key", ["a." * 50_000 + "a", "a." * 200 + "a", "a" * 100_000], ids=len)
def test_a_key_cannot_be_endless(key):
    with pytest.raises(BadInputError, match="more than 1,000 characters or 100 parts"):
        load_config("cartpole", [f"{key}=1"])


def test_aliases_and_merge_keys_work_within_the_limits():
    Path("my.yaml").write_text(
        "env: {id: CartPole-v1, kwargs: &base {a: [1], b: 2}}\neval.env_kwargs: {<<: *base, b: 3}"
    )
    assert load_config("my.yaml").eval.env_kwargs == {"a": [1], "b": 3}


def test_a_run_reads_back_more_than_a_file_may_hold():
    kwargs = {"deep": config_text.parse("[" * 32 + "]" * 32, "")}
    config = load_config("cartpole", {"env.kwargs": kwargs})
    for name in ("config.yaml", "status.json"):
        RunFolder("run").write(name, config_text.dump(config).encode())
    assert RunFolder("run").config() == load_config("run/config.yaml") == config
    with pytest.raises(BadInputError, match="32 levels"):
        load_config(Path("run/config.yaml").rename("copy.yaml"))
