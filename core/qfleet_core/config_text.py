"""Config as text: YAML files, `key=value` overrides, and the saved form."""

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import yaml as pyyaml
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver

from qfleet_core.config import Config
from qfleet_core.config_limits import STORED, TYPED, Limits, excess
from qfleet_core.errors import BadInputError

Tree = dict[str, Any]
Overrides = Mapping[str, Any] | Sequence[str]

_MAX_KEY_CHARACTERS = 1_000
_STRAY = ". Indent with spaces, not tabs, and quote text that begins with `, @ or %."


class _Resolver(VersionedResolver):
    """Reads a bare yes, no, on or off as a boolean. As text, `is_slippery: no` would be true."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and value.lower() in ("yes", "no", "on", "off"):
            value = "true"  # only the type is decided here
        return super().resolve(kind, value, implicit)


class _Representer(SafeRepresenter):
    """Writes what readers of YAML 1.1, such as PyYAML, take the same way."""

    def number(self, value: float) -> ScalarNode:
        node = pyyaml.representer.SafeRepresenter().represent_float(value)
        return self.represent_scalar(node.tag, node.value)

    def text(self, value: str) -> ScalarNode:
        tag = pyyaml.resolver.Resolver().resolve(pyyaml.ScalarNode, value, (True, False))
        style = None if tag.endswith(":str") and value.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)


_Representer.add_representer(float, _Representer.number)
_Representer.add_representer(str, _Representer.text)


def _yaml() -> YAML:
    # YAML 1.2, in which 1e-4 is a number and a repeated key is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Representer = _Resolver, _Representer
    return yaml


def parse(text: str | bytes, source: str, limits: Limits = STORED) -> Any:
    try:
        if not (fault := excess(text, limits)):
            return _yaml().load(text)
    except (YAMLError, pyyaml.YAMLError, LookupError, TypeError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        line = f", line {mark.line + 1}" if mark else ""
        hint = _STRAY * ("cannot start any token" in str(problem))
        raise BadInputError(f"{source}{line} is not valid YAML: {problem or error}{hint}") from None
    raise BadInputError(
        f"{source} {fault}. Keep large data in a file of its own, and give its path as a kwarg."
    )


def dump(config: Config) -> str:
    """Every key that has an effect, as YAML that `qfleet train` reads back."""
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(config.effective(), text)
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
        whole = ".".join((*path, written))
        if len(whole) > _MAX_KEY_CHARACTERS or len(path) + len(inner) >= STORED.depth:
            raise BadInputError(
                f"The key {whole:.60}... has more than {_MAX_KEY_CHARACTERS:,} characters or "
                f"{STORED.depth} parts."
            )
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
                f"{override!r:.80} is not an override. Write key=value, such as learner.gamma=0.99."
            )
        tree = merge(tree, {key: parse(text, f"The value in {override:.80}", TYPED)})
    return tree


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
