"""Redis as a board, which any machine can reach with a URL and the run's name."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import ValidationError

from qfleet.runs.folder import Command, Which
from qfleet.runs.status import Status
from qfleet.runs.storage import transfer_seconds
from qfleet_core.errors import BadInputError, did_you_mean, require_extra
from qfleet_core.saved_policy import SavedPolicy

require_extra("redis", "--redis", "redis")
import redis  # noqa: E402

_STATUSES = "qfleet:runs"
_ANSWER_SECONDS = 5
_KEPT_SECONDS = 7 * 24 * 3600
"""How long a run stays on the board after its last status."""


def _keys(name: str) -> tuple[str, str]:
    return f"qfleet:policies:{name}", f"qfleet:commands:{name}"


def _expired(status: Status) -> bool:
    """Redis can expire one field of a hash only from 7.4, so statuses go by their own time."""
    return time.time() - status.time > _KEPT_SECONDS


class RedisServer:
    """A connection whose name and errors never show the URL's password."""

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            self._client = self._new_client(_ANSWER_SECONDS)
            self._client.connection_pool.make_connection()  # checks the URL's options
        except (ValueError, TypeError, redis.RedisError):
            raise BadInputError(
                "--redis is not a valid URL. Write redis://:PASSWORD@HOST:PORT/0, or rediss:// for "
                "TLS, with any special characters in the password percent-encoded."
            ) from None

    def __str__(self) -> str:
        options = self._client.get_connection_kwargs()
        address = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        return f"Redis at {address}"

    @contextmanager
    def client(self, sending_bytes: int = 0) -> Iterator[Any]:
        """A client's time limit covers the whole of a write, so a large one gets its own."""
        try:
            if not sending_bytes:
                yield self._client
                return
            self._client.ping()  # a server that hangs is not given that much time
            with self._new_client(_ANSWER_SECONDS + transfer_seconds(sending_bytes)) as patient:
                yield patient
        except redis.RedisError as error:
            raise OSError(f"{self}: {error}") from None

    def runs(self) -> dict[str, Status]:
        return {name: each.checked() for name, each in self._stored().items() if not _expired(each)}

    def forget_expired(self) -> None:
        for name, status in self._stored().items():
            if _expired(status):
                with self.client() as client:
                    client.pipeline().hdel(_STATUSES, name).delete(*_keys(name)).execute()

    def _stored(self) -> dict[str, Status]:
        with self.client() as client:
            stored = sorted(client.hgetall(_STATUSES).items())
        return {name.decode(): Status.model_validate_json(text) for name, text in stored}

    def _new_client(self, seconds: float) -> redis.Redis:
        # from_url never retries, so no command is applied twice.
        return redis.Redis.from_url(
            self._url, socket_timeout=seconds, socket_connect_timeout=_ANSWER_SECONDS
        )


class RedisBoard:
    """`run` is the run's name, or its folder, whose last part is its name."""

    def __init__(self, url: str, run: str) -> None:
        name = run.rstrip("/").rpartition("/")[2]
        self.server, self._name = RedisServer(url), name
        self._policies, self._commands = _keys(name)
        self._folder = run.rstrip("/") if run.startswith("/") or "://" in run else None

    def __str__(self) -> str:
        return f"{self._name} in {self.server}"

    def claim(self, run: str, resuming: bool) -> None:
        """Takes the name for the run in folder `run`, unless another live run has it."""
        self.server.forget_expired()
        other = self.server.runs().get(self._name)
        if resuming and (other is None or other.run == run):
            return
        if other and other.live and other.run != run:
            raise BadInputError(
                f"{self.server} already has a live run named {self._name}, in {other.run}. "
                "Give --out another last part."
            )
        with self.server.client() as client:
            client.delete(self._policies, self._commands)

    def status(self) -> Status:
        with self.server.client() as client:
            text = client.hget(_STATUSES, self._name)
        if text is None or _expired(status := Status.model_validate_json(text)):
            nearest = did_you_mean(self._name, self.server.runs())
            raise BadInputError(f"{self.server} has no run named {self._name}.{nearest}")
        if self._folder not in (None, status.run):
            raise BadInputError(
                f"{self} is the run in {status.run}, not in {self._folder}. Give its name alone "
                "if you mean that one."
            )
        return status.checked()

    def policy(self, which: Which) -> SavedPolicy | None:
        with self.server.client() as client:
            data = client.hget(self._policies, which)
        return SavedPolicy.from_bytes(data, f"The {which} policy of {self}") if data else None

    def send(self, command: Command) -> None:
        with self._writing() as writes:
            writes.rpush(self._commands, command.model_dump_json())

    def write_status(self, status: Status) -> None:
        with self._writing() as writes:
            writes.hset(_STATUSES, self._name, status.model_dump_json())

    def write_policy(self, which: Which, policy: SavedPolicy) -> None:
        data = policy.to_bytes()
        with self._writing(len(data)) as writes:
            writes.hset(self._policies, which, data)

    def has_policy(self, which: Which) -> bool:
        with self.server.client() as client:
            return bool(client.hexists(self._policies, which))

    def take_commands(self) -> list[Command]:
        with self.server.client() as client:
            texts, _ = (
                client.pipeline().lrange(self._commands, 0, -1).delete(self._commands).execute()
            )
        commands = []
        for text in texts:
            with suppress(ValidationError):
                commands.append(Command.model_validate_json(text))
        return commands

    @contextmanager
    def _writing(self, size_bytes: int = 0) -> Iterator[Any]:
        """One transaction, which also puts off the expiry of all the run's keys."""
        with self.server.client(size_bytes) as client, client.pipeline() as writes:
            yield writes
            for key in (_STATUSES, self._policies, self._commands):
                writes.expire(key, _KEPT_SECONDS)
            writes.execute()
