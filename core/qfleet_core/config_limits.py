"""How much YAML is read. Limits are checked on a stream of events, before any value is built."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import yaml

MAX_REPEATED_CHARACTERS = 100_000
_TOO_DEEP = "is nested more than {} levels deep"


class Limits(NamedTuple):
    size_bytes: float
    values: float
    depth: int


TYPED = Limits(size_bytes=1_000_000, values=20_000, depth=32)
"""For what people write: a file, or one override."""
STORED = Limits(size_bytes=math.inf, values=math.inf, depth=100)
"""For a run's own config, which holds all that its file, overrides and mappings gave together."""


@dataclass
class _Value:
    """A scalar or a collection, with its aliases written out."""

    anchor: str | None
    characters: int = 1
    depth: int = 0


def excess(text: str | bytes, limits: Limits) -> str | None:
    """The first limit that `text` passes, in words."""
    if len(text) > limits.size_bytes:
        return f"is larger than {limits.size_bytes / 1e6:g} MB"
    try:
        # libyaml's parser, which is many times faster than the one that builds the values.
        return _excess_in(yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)), limits)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # it looks ahead, and has a limit of its own
            return _TOO_DEEP.format(limits.depth)
        raise


def _excess_in(events: Iterable[yaml.Event], limits: Limits) -> str | None:
    unclosed, anchored = [_Value(None)], dict[str, _Value]()
    values = repeated = 0
    for event in events:
        values += isinstance(event, yaml.NodeEvent)
        match event:
            case yaml.CollectionStartEvent():
                unclosed.append(_Value(event.anchor, depth=1))
                value = _Value(None, characters=0)
            case yaml.CollectionEndEvent():
                value = unclosed.pop()
            case yaml.ScalarEvent():
                value = _Value(event.anchor, 1 + len(event.value))
            case yaml.AliasEvent(anchor=str(name)):
                if any(each.anchor == name for each in unclosed):
                    return f"has the alias *{name} inside its own anchor"
                value = anchored.get(name, _Value(None))
                repeated += value.characters
            case _:
                continue
        if value.anchor:
            anchored[value.anchor] = value
        around = unclosed[-1]
        around.characters += value.characters
        around.depth = max(around.depth, 1 + value.depth)
        if values > limits.values:
            return f"has more than {limits.values:,} keys and values"
        if len(unclosed) - 1 + value.depth > limits.depth:
            return _TOO_DEEP.format(limits.depth)
        if repeated > MAX_REPEATED_CHARACTERS:
            return f"has aliases that repeat more than {MAX_REPEATED_CHARACTERS:,} characters"
    return None
