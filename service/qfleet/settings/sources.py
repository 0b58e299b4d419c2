"""From what the user names (a preset, a file or an environment) to a config."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation

from qfleet.runs import stored_config
from qfleet.runs.folder import RunFolder
from qfleet.settings import presets
from qfleet.settings.validation import refuse_inert, validate
from qfleet.user_code import trust
from qfleet.user_code.import_path import allow_imports_from
from qfleet_actors import atari
from qfleet_actors.envs import find_env, open_env, staying_put
from qfleet_actors.probe import is_grid_of_codes
from qfleet_actors.spaces import describe
from qfleet_actors.wrapping import layers
from qfleet_core import config_text
from qfleet_core.config import Config
from qfleet_core.config_limits import STORED, TYPED
from qfleet_core.config_text import Overrides, Tree, merge
from qfleet_core.errors import BadInputError, did_you_mean
from qfleet_core.seeds import keeping_globals

Source = str | os.PathLike[str] | Mapping[str, Any]

_NATURE_MIN_SIDE = 36
_HEADINGS = Config.model_fields.keys()


class Request(NamedTuple):
    """What the user has named."""

    preset: str | None
    written: Tree
    overrides: Tree

    @property
    def given(self) -> Tree:
        return merge(self.written, self.overrides)


def load_config(source: Source, overrides: Overrides = ()) -> Config:
    request = read_request(source, overrides)
    return resolve(request, preset_under(request))


def read_request(source: Source, overrides: Overrides = ()) -> Request:
    allow_imports_from(trust.current_folder())
    written, changes = _read(source), config_text.override_tree(overrides)
    preset = changes.pop("preset", written.pop("preset", None))
    return Request(None if preset is None else str(preset), written, changes)


def preset_under(request: Request) -> Tree:
    if request.preset == "auto":
        return _suited_to(validate({"env": request.given.get("env", {})}, {}))
    return {} if request.preset is None else _preset(request.preset)


def resolve(request: Request, base: Tree) -> Config:
    """The config in which `base`, and below it the defaults, give what the user did not name."""
    config = validate(merge(base, request.given), request.overrides)
    inert = config.inert_keys()
    # An override may switch off a feature that the file tunes, just as it may a preset's.
    with suppress(BadInputError):
        before = validate(merge(base, request.written), {}).inert_keys()
        inert = {key: need for key, need in inert.items() if key in before}
    refuse_inert(request.written, inert)
    return config


def preset_config(name: str) -> Config:
    """A preset with its defaults filled in, and a stand-in if it leaves the environment open."""
    return validate(merge({"env": {"id": "your_module:YourEnv-v0"}}, _preset(name)), {})


def _read(source: Source) -> Tree:
    if isinstance(source, Mapping):
        return merge({}, source)
    if not isinstance(source, str | os.PathLike):
        raise BadInputError(
            f"config={source!r:.60} should be a preset, a file, a Gymnasium id or a mapping. Each "
            'actor makes its own environment, so name a class or function: "my_module:MyEnv".'
        )
    try:
        return _read_name(os.fspath(source))
    except OSError as error:
        raise BadInputError(f"The config {source} cannot be read: {error.strerror}.") from None


def _read_name(name: str) -> Tree:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
    if name in presets.names():
        return {"preset": name}
    if path.is_file():
        is_runs_own = path.name == "config.yaml" and trust.is_run(path.parent)
        with path.open("rb") as file:
            text = file.read(None if is_runs_own else int(TYPED.size_bytes) + 1)
        tree = config_text.parse(text, name, STORED if is_runs_own else TYPED)
        if not isinstance(tree, dict):
            raise BadInputError(f"{name} should hold key: value pairs, such as `preset: cartpole`.")
        # A heading with nothing under it, as when its keys are commented out, changes nothing.
        written = {key: v for key, v in tree.items() if v is not None or key not in _HEADINGS}
        tree = merge({}, written)
        config_text.refuse_repeats(written, name)
        if isinstance(tree.get("env"), dict) and tree["env"].get("kwargs", {}) is None:
            del tree["env"]["kwargs"]
        if is_runs_own:
            tree |= stored_config.completed(tree, RunFolder(path.parent).policy)
            trust.admit_config(validate(tree, {}), path.parent)
        else:
            allow_imports_from(path.parent, Path.cwd())
        return tree
    if path.suffix in (".yaml", ".yml"):
        raise BadInputError(f"The config file {name} does not exist.")
    if (path / "config.yaml").is_file():
        raise BadInputError(f"{name} is a folder. Did you mean {path / 'config.yaml'}?")
    if "-v" not in name and ":" not in name and "/" not in name:
        bare = {registration.name for registration in gym.registry.values()}
        if name not in bare:
            nearest = did_you_mean(name, [*gym.registry, *presets.names()])
            raise BadInputError(f"{name} is not a preset, a file or an environment id.{nearest}")
    return {"preset": "auto", "env": {"id": name}}


def _preset(name: str) -> Tree:
    tree: Tree = config_text.parse(presets.text(name), name)
    parent = tree.pop("preset", None)
    return merge(_preset(parent) if parent else {}, tree)


def _suited_to(config: Config) -> Tree:
    """The preset for this kind of observation, stopping at the environment's own pass mark."""
    env, registration = config.env, find_env(config.env.id)
    with keeping_globals(), staying_put(env.id), open_env(env) as made:
        spec = describe(made, env)
        stacks = any(isinstance(layer, FrameStackObservation) for layer in layers(made))
        sides = [
            min(shape[1:])
            for leaf, shape in spec.images.items()
            if leaf.is_picture and not is_grid_of_codes(made, env.id, leaf)
        ]
    if not sides:
        tree = _preset("vector")
    else:
        is_atari = atari.is_atari(registration)
        tree = _preset("atari" if is_atari else "pixels")
        if is_atari and atari.is_raw(registration, env):
            del tree["env"]["kwargs"]  # the picture's size is the user's business
        if (side := min(sides)) < _NATURE_MIN_SIDE:
            small = [[16, 3, 1]] if side <= 16 else [[16, 4, 2], [32, 3, 2]]
            tree = merge(tree, {"network.convolutions": small})
        if stacks or any(leaf.stacked for leaf in spec.leaves):
            tree = merge(tree, {"env.frame_stack": 1})
    return merge(tree, {"stop.score": registration.reward_threshold})
