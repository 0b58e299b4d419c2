"""Which code a run may make this process execute. A run folder may come from a stranger."""

import hmac
import json
import os
import re
import secrets
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, all_suffixes
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym

from qfleet.runs.folder import RunFolder
from qfleet.runs.storage import Location, Storage
from qfleet.user_code import bundle, import_path
from qfleet_actors.envs import find_env
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError
from qfleet_core.imports import import_module
from qfleet_core.saved_policy import PolicyInfo, Provenance

_KEY_BYTES = 32
_PLACE_KEY = re.compile(r"(path|file|filename|folder|dir|directory|module|entry_point)s?$")
_PLACE_OR_CODE = re.compile(r"[/\\]|^\s*[A-Za-z_][\w.]*:[A-Za-z_]")
_RUN_MARKS = (
    ("policies/best.safetensors",),
    ("policies/latest.safetensors",),
    ("checkpoints", "leases"),
    ("config.yaml", "status.json"),
)


def sealed(info: PolicyInfo) -> PolicyInfo:
    """With the user's local code inside, and signed if anything in it could call for trust."""
    files = bundle.gather(info)
    code = Provenance(files=files, arguments=bundle.arguments_read(info, files))
    info = info.model_copy(update={"code": code})
    if not (info.code.files or bundle.named_code(info) or any(bundle.given_text(info))):
        return info
    # Another run may make the key first. With no home to write in, this one goes unsigned.
    with suppress(OSError):
        _key_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _key_path().exists():
            key = secrets.token_bytes(_KEY_BYTES)
            Storage(_key_path().parent).write(_key_path().name, key, exclusive=True)
            _key_path().chmod(0o600)
    return info.model_copy(update={"code": code.model_copy(update={"signature": _signature(info)})})


def _is_authors(info: PolicyInfo) -> bool:
    """Whether this user signed exactly this code with exactly these settings."""
    ours, theirs = _signature(info), info.code.signature
    return bool(ours and theirs and hmac.compare_digest(ours.encode(), theirs.encode()))


def admit(info: PolicyInfo, run: Location, trust: bool, env: bool = True) -> None:
    """Makes a policy's code importable, or refuses it. Without `env`, only the network's."""
    named = {p: key for p, key in bundle.named_code(info).items() if env or key == "network.kind"}
    if not (env or named):
        return
    if trust or _is_authors(info):
        import_path.allow_imports_from(Path.cwd() if trust else current_folder())
        unregistered = env and _is_unregistered(info.env.id)
        if named or unregistered:
            import_path.use_stored(info.code.files)
        if env and _is_unregistered(info.env.id):
            _register_from(info.code.files)
    elif objection := _objection(info, run, env):
        stored = f" `qfleet code {run} --out FOLDER` shows what it stores." * bool(info.code.files)
        raise BadInputError(
            f"{run} was not made by you on this machine, and {objection}. If you trust whoever "
            f"made it, pass --trust (in Python, trust=True).{stored}"
        )


def is_run(folder: Path) -> bool:
    """Whether any command could take it for a run, even with other files removed."""
    return any(all((folder / name).exists() for name in marks) for marks in _RUN_MARKS)


def current_folder() -> Path:
    """Where local modules may lie, unless it is a run in which someone has put code.

    Libraries try optional imports, and Ray's workers search this folder first, so a module here can
    run though no setting names it.
    """
    folder = Path.cwd()
    for path in folder.rglob("*") if is_run(folder) else ():
        if path.suffix in all_suffixes():
            raise BadInputError(
                f"The current folder is a run, and holds code that qfleet did not write ({path}). "
                "Python could import it from here. Run the command from another folder."
            )
    return folder


def admit_config(config: Config, run: Path) -> None:
    """Holds a run's own config.yaml to the same rule as its policies, before it is trained from."""
    code = Provenance()
    with suppress(BadInputError):  # a damaged policy vouches for nothing
        policy = RunFolder(run).policy("latest") or RunFolder(run).policy("best")
        code = policy.info.code if policy else code
    settings: dict[str, Any] = {"env": config.env, "network": config.network, "eval": config.eval}
    info = PolicyInfo.model_construct(**settings, code=code)
    if _is_authors(info):
        tops = {path.partition(":")[0].partition(".")[0] for path in bundle.named_code(info)}
        if not all(top in sys.modules or find_spec(top) for top in tops):
            import_path.use_stored(code.files)
    elif objection := _objection(info, run):
        raise BadInputError(
            f"{run / 'config.yaml'} does not match a policy that you trained on this machine, and "
            f"{objection}. If you trust it, run `qfleet code {run} --out FOLDER`, copy config.yaml "
            "into FOLDER, and train from there."
        )


def _objection(info: PolicyInfo, run: Location, env: bool = True) -> str | None:
    """What in these settings goes beyond installed environments, wrappers and networks."""
    folder = Path(run).expanduser().resolve()
    import_path.forbid_imports_from(folder)
    if info.code.arguments:
        return "its code reads a command line that is stored in the run"
    for key, text in bundle.given_text(info, env):
        if _PLACE_KEY.search(key.lower()) or _PLACE_OR_CODE.search(text) or _is_here(text):
            return f"{key}={text!r:.80} may name a file or code"
    if env and info.code.files and _is_unregistered(info.env.id):
        return f"env.id={info.env.id!r} needs the code that is stored in the run"
    # Not keyed by path, so that one path cannot pass as two kinds of thing.
    wanted = [(info.env.id, "env.id")] if env and ":" in info.env.id else []
    wanted += [(wrapper.id, "env.wrappers") for wrapper in info.env.wrappers if env]
    wanted += [(p, key) for p, key in bundle.named_code(info).items() if key == "network.kind"]
    for path, key in wanted:
        if fault := _fault(path, key, folder):
            return f"{key}={path!r} {fault}"
    return None


def _fault(path: str, key: str, run: Path) -> str | None:
    module, _, name = path.rpartition(":")
    parts = module.split(".")
    is_script = "__main__" in parts and module != "__main__"
    if is_script or parts[0] in sys.stdlib_module_names or not all(map(str.isidentifier, parts)):
        return "is not an environment, a wrapper or a network"
    places = [] if module == "__main__" else _places(parts)
    if places is None or any(place.is_relative_to(run) for place in places):
        return "needs code that is neither installed nor on Python's path"
    found = getattr(import_module(module, f"{key}={path}"), name, None)
    if key == "env.id" and not callable(found):
        return None  # an id, which only the installed module can have registered
    base: type = gym.Env if key == "env.id" else gym.Wrapper
    label = f"gymnasium.{base.__name__}"
    if key == "network.kind":
        from torch.nn import Module

        base, label = Module, "torch.nn.Module"
    if not (isinstance(found, type) and issubclass(found, base)):
        return f"is not a subclass of {label}"
    return None


def _places(parts: list[str]) -> list[Path] | None:
    """Where a module and the packages above it lie, found without running any of them."""
    places: list[Path] = []
    search: list[str] | None = None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        spec: ModuleSpec | None = getattr(sys.modules.get(name), "__spec__", None)
        for finder in sys.meta_path:
            with suppress(KeyError):  # a namespace package inside one that is not yet imported
                spec = spec or finder.find_spec(name, search)
        if spec is None:
            return None
        search = list(spec.submodule_search_locations or ())
        places += [
            Path(place).resolve() for place in search + [spec.origin] * spec.has_location if place
        ]
    return places


def _is_unregistered(env_id: str) -> bool:
    with suppress(BadInputError):
        return ":" not in env_id and not find_env(env_id)
    return True


def _register_from(files: dict[str, bytes]) -> None:
    """A bare id names no module, so imports those stored modules that register environments."""
    for name, source in files.items():
        if name.endswith(".py") and b"register(" in source:
            module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            import_module(module, f"The run's {name}")


def _is_here(text: str) -> bool:
    with suppress(OSError, ValueError):
        return bool(text.strip(".")) and Path(text).is_file()
    return False


def _key_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "qfleet", "author.key")


def _signature(info: PolicyInfo) -> str | None:
    try:
        key = _key_path().read_bytes()
    except OSError:
        return None
    signed = [
        info.env.id,
        info.env.kwargs,
        [[wrapper.id, wrapper.kwargs] for wrapper in info.env.wrappers],
        info.eval.env_kwargs,
        info.network.kind,
        getattr(info.network, "kwargs", {}),
        import_path.digest(info.code.files),
        *info.code.arguments,
    ]
    message = json.dumps(signed, sort_keys=True).encode()
    return hmac.new(key, message, "sha256").hexdigest() if len(key) == _KEY_BYTES else None
