"""Redis as a board, which any machine can reach with a URL and the run's name."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import ValidationError

from qfleet.boards.board import Command
from qfleet.run_folder import Which
from qfleet.status import Status
from qfleet_core.errors import BadInputError, did_you_mean
from qfleet_core.saved_policy import SavedPolicy

try:
    import redis
except ImportError:
    raise BadInputError(
        "--redis needs qfleet's `redis` extra: in qfleet's source folder, run "
        'pip install ".[redis]".'
    ) from None

_STATUSES = "qfleet:runs"
_TIMEOUT_SECONDS = 5


class RedisServer:
    """A connection whose name and errors never show the URL's password."""

    def __init__(self, url: str) -> None:
        try:
            # from_url never retries, so no command is applied twice.
            self._client = redis.Redis.from_url(
                url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
            )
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
    def client(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.RedisError as error:
            raise OSError(f"{self}: {error}") from None

    def runs(self) -> dict[str, Status]:
        with self.client() as client:
            stored = sorted(client.hgetall(_STATUSES).items())
        return {name.decode(): Status.model_validate_json(text).checked() for name, text in stored}


class RedisBoard:
    """`run` is the run's name, or its folder, whose last part is its name."""

    def __init__(self, url: str, run: str) -> None:
        name = run.rstrip("/").rpartition("/")[2]
        self.server, self._name = RedisServer(url), name
        self._policies, self._commands = f"qfleet:policies:{name}", f"qfleet:commands:{name}"

    def __str__(self) -> str:
        return f"{self._name} in {self.server}"

    def claim(self, run: str, resuming: bool) -> None:
        """Takes the name for the run in folder `run`, unless another live run has it."""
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
        if text is None:
            nearest = did_you_mean(self._name, self.server.runs())
            raise BadInputError(f"{self.server} has no run named {self._name}.{nearest}")
        return Status.model_validate_json(text).checked()

    def policy(self, which: Which) -> SavedPolicy | None:
        with self.server.client() as client:
            data = client.hget(self._policies, which)
        return SavedPolicy.from_bytes(data, f"The {which} policy of {self}") if data else None

    def send(self, command: Command) -> None:
        with self.server.client() as client:
            client.rpush(self._commands, command.model_dump_json())

    def post_status(self, status: Status) -> None:
        with self.server.client() as client:
            client.hset(_STATUSES, self._name, status.model_dump_json())

    def post_policy(self, which: Which, policy: SavedPolicy) -> None:
        with self.server.client() as client:
            client.hset(self._policies, which, policy.to_bytes())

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
