"""What a config does not say about a run: whose weights it began from, and which code it ran."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Self

from pydantic import BaseModel

from qfleet.runs.folder import RunFolder, Which
from qfleet.user_code import bundle, import_path
from qfleet_actors.envs import find_env
from qfleet_core.archive import DamagedFileError
from qfleet_core.errors import some_of
from qfleet_core.saved_policy import PolicyInfo, SavedPolicy

FILE = "lineage.json"
UNRECORDED = {"parent": "origin not recorded"}
_INSTALLED = {"site-packages", "dist-packages"}
_SHORT_DIGITS = 7


class Parent(BaseModel, frozen=True):
    run: str
    policy: Which
    updates: int
    digest: str
    """Of the weights. It tells parents apart, since a run can move, and can train on."""

    @classmethod
    def of(cls, folder: RunFolder, which: Which, policy: SavedPolicy) -> Self:
        digest = import_path.digest({n: t.tobytes() for n, t in policy.weights.tensors().items()})
        return cls(run=folder.label, policy=which, updates=policy.weights.version, digest=digest)


class Code(BaseModel, frozen=True):
    """What a run has trained with from one env step on."""

    from_env_steps: int = 0
    versions: dict[str, str] = {}
    """Of qfleet, and of the installed packages that hold the environment, wrappers and network."""
    files: dict[str, str] = {}
    """The SHA-256 of each of the user's own files."""
    arguments: tuple[str, ...] = ()
    """The command line, if the environment reads it."""

    @classmethod
    def in_use(cls, info: PolicyInfo) -> Self:
        """As this process has imported it. `info` has been sealed."""
        versions, files = {"qfleet": metadata.version("qfleet")}, dict(info.code.files)
        for module in sorted(set(bundle.named_modules(info))):
            for root, place in bundle.places_of(module):
                if root.name in _INSTALLED:
                    versions |= _versions(module.partition(".")[0])
                elif root not in bundle.local_roots():  # as after pip install -e
                    sources = (path for path in bundle.files_in(place) if path.suffix == ".py")
                    files |= {p.relative_to(root).as_posix(): p.read_bytes() for p in sources}
        files |= _defined_in_script(info)
        return cls(versions=versions, files=_digests(files), arguments=info.code.arguments)

    def changes_since(self, old: "Code") -> Iterator[str]:
        names = sorted({name for name, _ in self.files.items() ^ old.files.items()})
        if not old.versions:  # only what an earlier release stored can be compared
            names = [name for name in names if name in old.files]
        if names:
            yield f"The code has changed since the run last trained: {some_of(names)}."
        for name, version in self.versions.items():
            if old.versions.get(name, version) != version:
                yield f"{name} changes from {old.versions[name]} to {version}."
        if self.arguments != old.arguments:
            yield f"The environment's command line changes to {list(self.arguments)}."


class Lineage(BaseModel, frozen=True):
    parent: Parent | None = None
    from_the_start: bool = True
    """False if the run was begun by a release that kept no record, so its parent is unknown."""
    code: tuple[Code, ...]
    """One more for each resume that changed it."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        return folder.model(FILE, cls) if folder.exists(FILE) else None

    @classmethod
    def so_far(cls, folder: RunFolder) -> Self:
        """For a run with no record, what its policies hold of its code."""
        if recorded := cls.read(folder):
            return recorded
        code = Code()
        with suppress(DamagedFileError):
            if policy := folder.policy("latest"):
                stored = policy.info.code
                code = Code(files=_digests(stored.files), arguments=stored.arguments)
        return cls(from_the_start=False, code=(code,))

    def write(self, folder: RunFolder) -> None:
        folder.write(FILE, self.model_dump_json(indent=2).encode())

    def resumed(self, code: Code, env_steps: int, say: Callable[[str], None]) -> Self:
        """Going on with `code` from a checkpoint. Code that came after it has left no trace."""
        kept = [self.code[0], *(c for c in self.code[1:] if c.from_env_steps < env_steps)]
        for change in code.changes_since(kept[-1]):
            say(change)
        if code != kept[-1].model_copy(update={"from_env_steps": 0}):
            kept.append(code.model_copy(update={"from_env_steps": env_steps}))
        return self.model_copy(update={"code": tuple(kept)})

    def identity(self) -> str:
        """The same only for runs that are repeats of one experiment, if their configs are."""
        return self.model_dump_json(exclude={"parent": {"run", "policy"}})

    def facts(self) -> dict[str, str]:
        """A short phrase for each thing that can set the run apart."""
        facts = {"parent": "fresh"} if self.from_the_start else dict(UNRECORDED)
        if parent := self.parent:
            name = parent.run.rpartition("/")[2]
            facts["parent"] = f"from {name} {parent.digest[:_SHORT_DIGITS]}"
        last: dict[str, str] = {}
        for code in self.code:
            for key, value in (now := _phrases(code)).items():
                if last.get(key) != value:
                    since = f" from step {code.from_env_steps:,}" * bool(code.from_env_steps)
                    earlier = f"{facts[key]}, then" if key in facts else key
                    facts[key] = f"{earlier} {value}{since}"
            last = now
        return facts


def _phrases(code: Code) -> dict[str, str]:
    digest = import_path.digest({name: text.encode() for name, text in code.files.items()})
    own = {"code": digest[:_SHORT_DIGITS] * bool(code.files), "arguments": " ".join(code.arguments)}
    return {key: value for key, value in (own | code.versions).items() if value}


def _digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}


def _versions(package: str) -> dict[str, str]:
    with suppress(metadata.PackageNotFoundError):
        return {package: metadata.version(package)}
    # This reads every installed package's list of files, so it comes second.
    names = metadata.packages_distributions().get(package, ())
    return {name: metadata.version(name) for name in sorted(names)}


def _defined_in_script(info: PolicyInfo) -> dict[str, bytes]:
    """The source of what a script or notebook defines, without the lines that only launch runs."""
    maker = find_env(info.env.id).entry_point
    named = [*bundle.named_code(info), maker if isinstance(maker, str) else ""]
    names = [path.partition(":")[2] for path in named if path.startswith("__main__:")]
    found = [getattr(sys.modules["__main__"], name, None) for name in names]
    return {
        f"__main__:{getattr(each, '__name__', '')}": _source(each).encode()
        for each in (maker, *found)
        if getattr(each, "__module__", None) == "__main__"
    }


def _source(thing: object) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(thing)  # type: ignore[arg-type]
    # A notebook keeps the source of a class's methods, and not of the class.
    methods = vars(thing).values() if isinstance(thing, type) else ()
    return "".join(map(_source, filter(inspect.isfunction, methods)))
