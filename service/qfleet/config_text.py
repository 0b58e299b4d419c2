"""Config as text: YAML files, `key=value` overrides, and the saved form."""

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver

from qfleet_core.config import Config
from qfleet_core.errors import BadInputError

Tree = dict[str, Any]
Overrides = Mapping[str, Any] | Sequence[str]


class _Resolver(VersionedResolver):
    """Reads a bare yes, no, on or off as a boolean. As text, `is_slippery: no` would be true."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and value.lower() in ("yes", "no", "on", "off"):
            value = "true"  # only the type is decided here
        return super().resolve(kind, value, implicit)


def _yaml() -> YAML:
    # YAML 1.2, in which 1e-4 is a number and a repeated key is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver
    return yaml


def parse(text: str | bytes, source: str) -> Any:
    try:
        return _yaml().load(text)
    except (YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise BadInputError(f"{source}{line} is not valid YAML: {problem or error}") from None


def dump(config: Config) -> str:
    """Every key that has an effect, as YAML that `qfleet train` reads back."""
    tree = config.model_dump(mode="json")
    for key in config.inert_keys():
        section, name = key.split(".")
        del tree[section][name]
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(tree, text)
    return text.getvalue()


def merge(base: Tree, changes: Mapping[str, Any], path: tuple[str, ...] = ()) -> Tree:
    """`base` under `changes`, which lie at `path`. Mappings merge.

    A dotted key reaches into sections. Inside a kwarg's value it is the user's data, and is kept.
    """
    merged, is_data = dict(base), any(name.endswith("kwargs") for name in path[:-1])
    for written, value in changes.items():
        if not isinstance(written, str):
            raise BadInputError(
                f"{'.'.join(path) or 'The config'} has the key {written}, which is not text. "
                "Settings are stored as JSON: quote the key, or give a list."
            )
        key, *inner = [written] if is_data else written.split(".")
        for name in reversed(inner):
            value = {name: value}
        if isinstance(value, Mapping):
            below = merged.get(key)
            value = merge(below if isinstance(below, dict) else {}, value, (*path, key))
        merged[key] = value
    return merged


def refuse_repeats(written: Tree, source: str) -> None:
    """YAML sees no repeat in `learner.gamma: 0.9` beside `learner: {gamma: 0.8}`."""
    keys = sorted(f"{key}." for key, value in leaves(written) if value != {})
    for key, following in pairwise(keys):
        if following.startswith(key):
            raise BadInputError(f"{source} sets {key[:-1]} twice. Keep one of them.")


def override_tree(overrides: Overrides) -> Tree:
    if isinstance(overrides, Mapping):
        return merge({}, overrides)
    tree: Tree = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not (key and equals and text):
            raise BadInputError(
                f"{override!r} is not an override. Write key=value, such as learner.gamma=0.99."
            )
        tree = merge(tree, {key: parse(text, f"The value in {override}")})
    return tree


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
