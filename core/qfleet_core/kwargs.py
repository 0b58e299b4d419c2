"""The user's keyword arguments: stored as JSON, and handed over as Python had them."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BeforeValidator, JsonValue

_Made = TypeVar("_Made")


def to_json(value: Any) -> Any:
    """Marks the tuples and arrays at any depth, which JSON would otherwise turn into lists."""
    match value:
        case Mapping():
            return {key: to_json(item) for key, item in value.items()}
        case list():
            return list(map(to_json, value))
        case tuple():
            return {"$tuple": list(map(to_json, value))}
        case np.ndarray():
            return {"$array": value.tolist(), "$dtype": str(value.dtype)}
        case np.generic():
            return value.item()
    return value


Kwargs = Annotated[dict[str, JsonValue], BeforeValidator(to_json)]


def from_json(value: Any, lists: type = list) -> Any:
    """A new copy, so that code which changes its arguments changes nobody else's."""
    match value:
        case {"$tuple": list(items)}:
            return tuple(from_json(item, lists) for item in items)
        case {"$array": items, "$dtype": dtype}:
            return np.array(items, dtype)
        case dict():
            return {key: from_json(item, lists) for key, item in value.items()}
        case list():
            return lists(from_json(item, lists) for item in value)
    return value


def tuple_parameters(function: Callable[..., Any]) -> set[str]:
    """The parameters whose annotation, or else whose default, asks for a tuple and not a list."""
    with suppress(TypeError, ValueError):  # compiled code may have no signature
        parameters = inspect.signature(function).parameters.values()
        hints = {
            each.name: f"{each.annotation} {type(each.default)}".lower() for each in parameters
        }
        return {name for name, hint in hints.items() if "tuple" in hint and "list" not in hint}
    return set()


def call(make: Callable[..., _Made], kwargs: Mapping[str, Any], tuples: set[str]) -> _Made:
    """`make(**kwargs)`. YAML has only lists, so it is for the callee to say where it needs tuples.

    It does so by its signature, which gives `tuples`, or by failing without them.
    """
    given = {name: from_json(v, tuple if name in tuples else list) for name, v in kwargs.items()}
    has_lists = any(map(_holds_list, given.values()))
    try:
        return make(**given)
    except (AssertionError, TypeError, ValueError):
        if has_lists:
            with suppress(Exception):  # the first error is the one that fits what was written
                return make(**from_json(dict(kwargs), tuple))
        raise


def _holds_list(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if type(value) is tuple else ()
    return isinstance(value, list) or any(map(_holds_list, inner))
