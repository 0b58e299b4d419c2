"""Changing the process's own state for the length of a block."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Raises AttributeError for a name that `owner` lacks, so that no patch misses in silence."""
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Also undoes whatever the block itself does to the environment."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
