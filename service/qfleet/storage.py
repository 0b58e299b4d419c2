"""Files under one root, on a local disk or in object storage."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from qfleet_core.errors import BadInputError

Location = str | os.PathLike[str]

_SCHEMES = {"s3": "s3", "gs": "gcs"}


class Storage:
    """Every write is whole or absent. Every failure is an OSError, whatever the backend raises."""

    def __init__(self, location: Location) -> None:
        scheme, remote, _ = (name := os.fspath(location)).partition("://")
        self._local = not remote
        if not remote:
            # Not through fsspec's URL parsing, which gives "::" in a folder's name a meaning.
            self._fs, self._root = LocalFileSystem(), str(Path(name).expanduser().resolve())
            self._location = self._root
            return
        if scheme not in _SCHEMES:
            raise BadInputError(
                f"A run is a local folder, an s3:// URL or a gs:// URL, not {scheme}://."
            )
        try:
            self._fs, root = fsspec.url_to_fs(name, use_listings_cache=False)
        except ImportError:
            raise BadInputError(
                f"{scheme}:// needs qfleet's `{_SCHEMES[scheme]}` extra: in qfleet's source "
                f'folder, run pip install ".[{_SCHEMES[scheme]}]".'
            ) from None
        self._root, self._location = root.rstrip("/"), name.rstrip("/")

    def __str__(self) -> str:
        return self._location

    def read(self, name: str) -> bytes:
        with _os_errors():
            data: bytes = self._fs.cat_file(self._path(name))
        return data

    def exists(self, name: str) -> bool:
        with _os_errors():
            return bool(self._fs.exists(self._path(name)))

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder, in order. Nothing, if there is no such folder."""
        try:
            with _os_errors():
                paths = self._fs.ls(self._path(folder), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(filter(None, (path.rpartition("/")[2] for path in paths)))

    def write(self, name: str, data: bytes, *, exclusive: bool = False, staging: str = "") -> None:
        """With `exclusive`, raises FileExistsError unless this call is the one that makes it.

        On a disk the file is made beside its place, or in the folder `staging`, and moved in.
        """
        if not self._local:
            with _os_errors():
                self._fs.pipe_file(
                    self._path(name), data, mode="create" if exclusive else "overwrite"
                )
            return
        path = Path(self._path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = (Path(self._path(staging)) if staging else path.parent) / f".{uuid.uuid4().hex}"
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (os.link if exclusive else os.replace)(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)

    def make_folder(self, name: str) -> None:
        if self._local:
            Path(self._path(name)).mkdir(parents=True, exist_ok=True)

    def delete(self, name: str) -> None:
        """Removes a file, or on a disk a folder with its files, if it is there."""
        path = self._path(name)
        with suppress(FileNotFoundError), _os_errors():
            if self._local:
                self._fs.rm(path, recursive=True)
            else:
                self._fs.rm_file(path)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _os_errors() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error)) from error
