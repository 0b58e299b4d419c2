"""What qfleet changes about imports: the user's folders, or one run's stored code, at a time.

Each change first undoes the last, so that two runs may each have a `my_env.py`, and a file that is
edited between two trainings is read again.
"""

import hashlib
import importlib
import os
import sys
import tempfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from qfleet_core.errors import BadInputError

_undo = ExitStack()
folders: list[Path] = []
"""Where the user's local modules lie."""
stored_sources: dict[str, tuple[Path, bytes]] = {}
"""Each file that was last gathered for a run, by its relative name: where it lay, and its bytes."""


def allow_imports_from(*local: Path) -> None:
    """Lets `module:name` find modules in these folders. Installed ones keep their precedence."""
    _undo.close()
    _forget_edited()
    folders[:] = [folder.resolve() for folder in local]
    for folder in folders:
        _add(folder, len(sys.path))


def forbid_imports_from(folder: Path) -> None:
    """Leaves only Python's own path, less whatever lies in `folder`."""
    allow_imports_from()
    for index, entry in reversed(list(enumerate(sys.path))):
        if Path(entry).resolve().is_relative_to(folder):
            _undo.callback(sys.path.insert, index, sys.path.pop(index))


def use_stored(files: Mapping[str, bytes]) -> None:
    """Puts a run's code ahead of everything else."""
    if not files:
        return
    root = unpack(files, _private_folder() / digest(files)[:32])
    modules, registrations = _forget(_tops(files))
    _undo.callback(sys.modules.update, modules)
    _undo.callback(gym.registry.update, registrations)
    folders.insert(0, root)
    _add(root, 0)


def digest(files: Mapping[str, bytes]) -> str:
    parts = [(name, hashlib.sha256(data).hexdigest()) for name, data in sorted(files.items())]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def unpack(files: Mapping[str, bytes], root: Path) -> Path:
    """Writes the files under `root`. Several processes may do so at once."""
    for name in files:
        if root.resolve() not in (root / name).resolve().parents:
            raise BadInputError(f"The run's code is damaged: {name!r} lies outside its folder.")
    for name, data in files.items():
        path = root / name
        if not (path.is_file() and path.read_bytes() == data):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{os.getpid()}.partial")
            partial.write_bytes(data)
            partial.replace(path)
    return root


def roots_of(module: Any) -> set[Path]:
    """The entries of the import path from which a top-level module or package came."""
    spec = getattr(module, "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin] * spec.has_location)
    return {Path(place).parent.resolve() for place in places or ()}


def home_module(registration: EnvSpec) -> str:
    """The module in which an environment is defined."""
    maker = registration.entry_point
    return maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")


def _add(folder: Path, index: int) -> None:
    importlib.invalidate_caches()
    if str(folder) not in sys.path:
        sys.path.insert(index, str(folder))
        _undo.callback(_remove, folder, set(sys.modules))


def _remove(folder: Path, older: set[str]) -> None:
    newer = [name for name in sys.modules.keys() - older if "." not in name]
    _forget({name for name in newer if folder in roots_of(sys.modules[name])})
    with suppress(ValueError):
        sys.path.remove(str(folder))


def _forget_edited() -> None:
    """Modules on Python's own path, as beside a script, outlast `_undo`.

    After an edit the old ones would train, while the new files were stored with the policy.
    """
    if any(path.is_file() and path.read_bytes() != data for path, data in stored_sources.values()):
        paths = {str(path) for path, _ in stored_sources.values()}
        tops = _tops(stored_sources)
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            if os.path.realpath(getattr(sys.modules[name], "__file__", None) or "") in paths:
                del sys.modules[name]
    stored_sources.clear()


def _tops(names: Collection[str]) -> set[str]:
    tops = {PurePosixPath(name).parts[0].removesuffix(".py") for name in names if ".py" in name}
    return tops - {"__main__"}


def _forget(tops: Collection[str]) -> tuple[dict[str, Any], dict[str, EnvSpec]]:
    """Removes these packages' modules and environments, and returns them."""
    modules = [name for name in sys.modules if name.partition(".")[0] in tops]
    ids = [i for i, env in gym.registry.items() if home_module(env).partition(".")[0] in tops]
    return {name: sys.modules.pop(name) for name in modules}, {i: gym.registry.pop(i) for i in ids}


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir()).resolve() / f"qfleet-code-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise BadInputError(f"{folder} is open to other users. Remove it, or set TMPDIR.")
    return folder
