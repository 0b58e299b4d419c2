"""What to say when an optional dependency is missing."""

from importlib.util import find_spec

from qfleet_core.errors import BadInputError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise BadInputError(
            f"{purpose} needs {missing[0]}, from qfleet's `{extra}` extra: in qfleet's source "
            f'folder, run pip install ".[{extra}]".'
        )
