"""Gathering the user's local code, so that it can travel to workers and stay with the run."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import SimpleNamespace

from qfleet.runs.folder import legible
from qfleet.user_code import import_path
from qfleet_actors.envs import find_env, start_isolated
from qfleet_core.config_sections import NetworkConfig
from qfleet_core.errors import BadInputError
from qfleet_core.saved_policy import PolicyInfo

MAX_BYTES = 10_000_000
MAX_FILES = 2_000
_READS_ARGUMENTS = re.compile(rb"argv|argparse|optparse|absl")


def named_code(info: PolicyInfo) -> dict[str, str]:
    """Every `module:name` in a policy's settings, with the key that names it."""
    named = {wrapper.id: "env.wrappers" for wrapper in info.env.wrappers}
    if ":" in info.env.id:
        named[info.env.id] = "env.id"
    if isinstance(info.network, NetworkConfig) and info.network.is_own:
        named[info.network.kind] = "network.kind"
    return named


def named_modules(info: PolicyInfo) -> list[str]:
    """Those that the settings name, and the one that defines the environment."""
    named = [path.partition(":")[0] for path in named_code(info)]
    return [*named, import_path.home_module(find_env(info.env.id))]


def local_roots() -> set[Path]:
    """The folders whose modules travel with a run."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return {*import_path.folders, *([Path(script).resolve().parent] if script else [])}


def places_of(module: str) -> Iterator[tuple[Path, Path]]:
    """The entry of the import path that has a module, and the package or file that holds it."""
    for root in sorted(_roots(module.partition(".")[0])):
        if place := _place(root, module):
            yield root, place


def given_text(info: PolicyInfo, env: bool = True) -> Iterator[tuple[str, str]]:
    """Every string in the network's kwargs, and with `env` in all others, with its key."""
    if isinstance(info.network, NetworkConfig) and info.network.is_own:
        yield from _strings(info.network.kwargs, "network.kwargs")
    if env:
        yield from _strings(info.env.kwargs, "env.kwargs")
        yield from _strings(info.eval.env_kwargs, "eval.env_kwargs")
        yield from _strings([wrapper.kwargs for wrapper in info.env.wrappers], "env.wrappers")


def gather(info: PolicyInfo) -> dict[str, bytes]:
    """The local modules that the settings name, those that they import, and their data.

    A package is taken whole. A module that uses `__file__` brings the files and folders beside it
    that it, or a kwarg, names.
    """
    local, modules = local_roots(), named_modules(info)
    files: dict[str, bytes] = {}
    given, room = [text for _, text in given_text(info)], MAX_BYTES

    def take(root: Path, place: Path) -> None:
        nonlocal room
        for path in files_in(place):
            if (name := path.relative_to(root).as_posix()) in files:
                continue
            if legible(name) != name:
                raise BadInputError(f"The name of {legible(str(path))} is not UTF-8. Rename it.")
            room -= path.stat().st_size
            if room < 0 or len(files) == MAX_FILES:
                raise BadInputError(
                    f"Your local code passes the limit of {MAX_BYTES // 10**6} MB or "
                    f"{MAX_FILES:,} files at {path}. Move large data elsewhere and give its "
                    "absolute path in env.kwargs, or install the package on every machine."
                )
            files[name] = path.read_bytes()
            import_path.stored_sources[name] = (path.resolve(), files[name])
            if path.suffix == ".py":
                imported, texts = _read_source(files[name], name)
                modules.extend(imported)
                for text in texts + given if b"__file__" in files[name] else ():
                    if data := _data_beside(path, text):
                        take(root, data)

    seen = set()
    while modules:
        if (module := modules.pop()) not in seen:
            seen.add(module)
            for root, place in places_of(module):
                if root in local:
                    take(root, place)
    return dict(sorted(files.items()))


def arguments_read(info: PolicyInfo, files: dict[str, bytes]) -> tuple[str, ...]:
    """The script's arguments, if the environment reads them. Others may be secret, and stay out."""
    if not (sys.argv[1:] and any(map(_READS_ARGUMENTS.search, files.values()))):
        return ()
    # This process may have imported it long ago, so a new one is watched.
    with closing(start_isolated(info.env, seed=0).opened()) as env:
        return tuple(sys.argv[1:]) if env.reads_command_line else ()


def _strings(value: object, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, f"{key}.{name}")


def _roots(top: str) -> set[Path]:
    if not top.isidentifier() or top == "__main__" or top.partition("_")[0] == "qfleet":
        return set()
    with suppress(ValueError):  # a module made by hand has no spec
        return import_path.roots_of(SimpleNamespace(__spec__=find_spec(top)))
    return set()


def _place(root: Path, module: str) -> Path | None:
    """The package that holds a module, or else its file."""
    place = root
    for part in module.split("."):
        place /= part
        if (place / "__init__.py").is_file():
            return place
        if place.with_suffix(".py").is_file():
            return place.with_suffix(".py")
    return None


def files_in(place: Path) -> Iterator[Path]:
    """Leaves out hidden files, caches, virtual environments and runs."""
    if place.is_file():
        yield place
    for folder, inner, names in os.walk(place):
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        if "pyvenv.cfg" in names or "leases" in inner:
            inner.clear()
        else:
            paths = (Path(folder, name) for name in names if not name.startswith("."))
            yield from filter(Path.is_file, paths)


def _read_source(source: bytes, name: str) -> tuple[list[str], list[str]]:
    """The modules that a file may import, inside functions too, and its string constants."""
    modules, texts, package = [], [], ".".join(name.split("/")[:-1])
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                modules += [f"{base}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.append(node.value)
    entry_points = [text.partition(":")[0] for text in texts if text.count(":") == 1]
    return modules + entry_points, texts


def _data_beside(module: Path, text: str) -> Path | None:
    parts = Path(text).parts
    if not parts or Path(text).is_absolute() or any(part.startswith(".") for part in parts):
        return None
    with suppress(OSError, ValueError):  # most strings are no file's name
        return path if (path := module.parent / text).exists() else None
    return None
