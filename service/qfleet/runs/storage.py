"""Files under one root, on a local disk or in object storage."""

import os
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec
from fsspec.exceptions import FSTimeoutError
from fsspec.implementations.local import LocalFileSystem

from qfleet_core.errors import BadInputError, require_extra

Location = str | os.PathLike[str]

_ANSWER_SECONDS = 60.0
_SLOWEST_BYTES_PER_SECOND = 100_000


@dataclass(frozen=True)
class _Service:
    extra: str
    options: dict[str, Any] = field(default_factory=dict)
    rewrite_seconds: float = 0.0


_SERVICES = {
    # Otherwise s3fs reads a large object as ranges, which can come from different versions of it,
    # and retries none that breaks off.
    "s3": _Service("s3", options={"max_concurrency": 1}),
    "gs": _Service("gcs", rewrite_seconds=1.0),
}


def transfer_seconds(size_bytes: int) -> float:
    """What to add to a request's time limit for the data that it carries."""
    return size_bytes / _SLOWEST_BYTES_PER_SECOND


class Storage:
    """Every write is whole or absent. Every failure is an OSError, whatever the backend raises.

    Every request to a bucket has a time limit, its retries included.
    """

    def __init__(self, location: Location) -> None:
        scheme, remote, _ = (name := os.fspath(location)).partition("://")
        self._local = not remote
        self.rewrite_seconds = 0.0
        """The least time between two writes of one file. A write that comes sooner waits."""
        self._written_at: dict[str, float] = {}
        self._lock = threading.Lock()
        if not remote:
            # Not through fsspec's URL parsing, which gives "::" in a folder's name a meaning.
            self._fs, self._root = LocalFileSystem(), str(Path(name).expanduser().resolve())
            self._location = self._root
            return
        if not (service := _SERVICES.get(scheme)):
            raise BadInputError(
                f"A run is a local folder, an s3:// URL or a gs:// URL, not {scheme}://."
            )
        require_extra(service.extra, f"{scheme}://", f"{service.extra}fs")
        self._fs, root = fsspec.url_to_fs(name, use_listings_cache=False, **service.options)
        self._root, self._location = root.rstrip("/"), name.rstrip("/")
        self.rewrite_seconds = service.rewrite_seconds

    def __str__(self) -> str:
        return self._location

    def read(self, name: str) -> bytes:
        size_bytes = 0 if self._local else self._ask("size", name)
        data: bytes = self._ask("cat_file", name, size_bytes=size_bytes)
        return data

    def exists(self, name: str) -> bool:
        return bool(self._ask("exists", name))

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder, in order. Nothing, if there is no such folder."""
        try:
            paths = self._ask("ls", folder, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(filter(None, (path.rpartition("/")[2] for path in paths)))

    def write(self, name: str, data: bytes, *, exclusive: bool = False, staging: str = "") -> None:
        """With `exclusive`, raises FileExistsError unless this call is the one that makes it.

        On a disk the file is made beside its place, or in the folder `staging`, and moved in.
        """
        if not self._local:
            self._upload(name, data, "create" if exclusive else "overwrite")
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
        with suppress(FileNotFoundError):
            if self._local:
                self._ask("rm", name, recursive=True)
            else:
                self._ask("rm_file", name)

    def _upload(self, name: str, data: bytes, mode: str) -> None:
        if (last := self._written_at.get(name)) is not None:
            time.sleep(max(0.0, last + self.rewrite_seconds - time.monotonic()))
        try:
            self._ask("pipe_file", name, data, mode=mode, size_bytes=len(data))
        finally:
            with self._lock:
                now, times = time.monotonic(), self._written_at.items()
                recent = {other: at for other, at in times if now - at < self.rewrite_seconds}
                self._written_at = recent | {name: now}

    def _ask(self, call: str, name: str, *data: bytes, size_bytes: int = 0, **options: Any) -> Any:
        seconds = _ANSWER_SECONDS + transfer_seconds(size_bytes)
        limit = {} if self._local else {"timeout": seconds}
        try:
            return getattr(self._fs, call)(self._path(name), *data, **options, **limit)
        except FSTimeoutError:
            raise TimeoutError(f"{self}/{name}: no answer in {seconds:,.4g} s") from None
        except OSError:
            raise
        except Exception as error:
            raise OSError(str(error)) from error

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
