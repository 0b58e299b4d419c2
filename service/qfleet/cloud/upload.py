"""Choosing the files that travel with a job, and packing them."""

import fnmatch
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from qfleet_core.errors import BadInputError

MAX_BYTES = 100 * 2**20
"""Ray's limit for a job's working folder."""
MAX_FILES = 20_000

_IGNORE_FILES = (".gitignore", ".rayignore")
_SECRET_NAMES = (
    *("*.env", "*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.keytab", "*.ppk", "*.tfstate*"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "kubeconfig*", "*accesskeys.csv"),
    *("*credentials*", "*secret*", "token", "token.*", "*[-_]token", "*[-_]token.*"),
)
_SECRET_TEXT = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY|\b(AKIA|ASIA)[A-Z2-7]{16}\b")
_SNIFFED_BYTES = 2**20

_Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass(frozen=True)
class Upload:
    """Paths are relative to `folder`. A folder that is left out is named once."""

    folder: Path
    sizes: dict[str, int]
    left_out: dict[str, str]
    """Each with the reason."""

    def pack(self, archive: Path, extras: Mapping[str, str]) -> None:
        """Writes a zip of the files, and of `extras`, which maps names to text."""
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
            for name in self.sizes:
                zipped.write(self.folder / name, name)
            for name, text in extras.items():
                zipped.writestr(name, text)


def survey(folder: Path, config_file: Path | None = None) -> Upload:
    """Everything in `folder` that a job may need. The config goes whatever its name."""
    if Path.home().resolve().is_relative_to(folder):
        raise BadInputError(
            f"A job carries its whole folder, and {folder} is too much. Submit from a folder that "
            "holds just the config and your code."
        )
    upload, size = Upload(folder, {}, {}), 0
    for path, reason in _walk(folder, []):
        name = path.relative_to(folder).as_posix()
        if reason and path != config_file:
            upload.left_out[name + "/" * path.is_dir()] = reason
            continue
        upload.sizes[name] = path.stat().st_size
        size += upload.sizes[name]
        if size > MAX_BYTES or len(upload.sizes) > MAX_FILES:
            largest = max(upload.sizes, key=upload.sizes.__getitem__)
            raise BadInputError(
                f"{folder} holds more than a job can carry ({MAX_BYTES // 2**20} MiB, "
                f"{MAX_FILES:,} files). List what it does not need, such as {largest}, in "
                ".rayignore."
            )
    if config_file:  # even from inside a folder that is left out
        upload.sizes[config_file.relative_to(folder).as_posix()] = config_file.stat().st_size
    return upload


def _walk(folder: Path, rules: _Rules) -> Iterator[tuple[Path, str | None]]:
    files = (folder / name for name in _IGNORE_FILES if (folder / name).is_file())
    lines = [line for file in files for line in file.read_text(errors="replace").splitlines()]
    rules = [(folder, GitIgnoreSpec.from_lines(lines)), *rules]
    for path in sorted(folder.iterdir()):
        if (reason := _reason(path, rules)) or path.is_file():
            yield path, reason
        else:
            yield from _walk(path, rules)


def _reason(path: Path, rules: _Rules) -> str | None:
    """Why a file or folder stays here, if it does."""
    if path.is_symlink():
        return "a link"
    if path.name.startswith("."):
        return "hidden"
    if path.name == "__pycache__":
        return "a cache"
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        return "a virtual environment"
    if (path / "leases").is_dir() or all((path / n).exists() for n in ("status.json", "policies")):
        return "a run folder"
    if _ignored(path, rules):
        return "in .gitignore or .rayignore"
    if not (path.is_dir() or path.is_file()):
        return "not a plain file"
    return "looks like a secret" if _is_secret(path) else None


def _ignored(path: Path, rules: _Rules) -> bool:
    """As in git, the nearest file that speaks of the path decides."""
    for base, spec in rules:
        verdict = spec.check_file(path.relative_to(base).as_posix() + "/" * path.is_dir()).include
        if verdict is not None:
            return verdict
    return False


def _is_secret(path: Path) -> bool:
    name = path.name.lower()
    if path.is_dir():
        return name in ("secrets", "credentials")
    # Code is judged by its text alone, since secret_door.py may well be an environment.
    if path.suffix != ".py" and any(fnmatch.fnmatchcase(name, each) for each in _SECRET_NAMES):
        return True
    with path.open("rb") as file:
        return bool(_SECRET_TEXT.search(file.read(_SNIFFED_BYTES)))
