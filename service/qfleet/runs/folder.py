"""The layout of a run's files. docs/runs.md describes it."""

import secrets
import time
import uuid
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from qfleet.runs import table_settings
from qfleet.runs.lease import Lease
from qfleet.runs.status import Status
from qfleet.runs.storage import Location, Storage
from qfleet.runs.stored_config import completed
from qfleet.runs.table_settings import TableSettings
from qfleet_core import config_text
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError
from qfleet_core.saved_policy import SavedPolicy

Which = Literal["best", "latest"]
_Model = TypeVar("_Model", bound=BaseModel)

# What file systems and desktops leave in folders that their owners think of as empty.
LITTER = {"lost+found", ".DS_Store", ".gitkeep"}


def legible(name: str) -> str:
    """A file's name that JSON can hold: each byte that is not UTF-8 becomes an escape."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class Command(BaseModel, frozen=True):
    """Scale to a number of actors, or with None stop. Obeying one twice does no harm."""

    actors: Annotated[int, Field(ge=1)] | None = None
    epoch: int
    """The trainer that it is meant for, so that a stop left over does not end the next one."""
    id: str = Field(default_factory=lambda: f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}")


class RunFolder:
    """Once `lease` is set, every write and delete is refused if that lease has been lost."""

    def __init__(self, location: Location) -> None:
        self.storage = Storage(location)
        self.lease: Lease | None = None

    @classmethod
    def for_output(cls, out: Location | None, suffix: str = "") -> "RunFolder":
        """The folder `out`, or a new one under runs/ whose name ends in `suffix`."""
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        folder = cls(f"runs/{stamp}{suffix}" if out is None else out)
        if folder.label != str(folder):
            raise BadInputError(f"The name {folder.label} is not UTF-8. Choose another --out.")
        return folder

    def __str__(self) -> str:
        return str(self.storage)

    @property
    def label(self) -> str:
        return legible(str(self))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    def read(self, name: str) -> bytes:
        return self.storage.read(name)

    def exists(self, name: str) -> bool:
        return self.storage.exists(name)

    def write(self, name: str, data: bytes) -> None:
        (self.lease or self.storage).write(name, data)

    def delete(self, name: str) -> None:
        (self.lease or self.storage).delete(name)

    def has_checkpoint(self) -> bool:
        return any(".manifest." in name for name in self.storage.names("checkpoints"))

    def require_empty(self, *but: str) -> None:
        if found := sorted(set(self.storage.names()) - LITTER - set(but)):
            raise BadInputError(
                f"{self} already holds something else ({found[0]}). Choose another --out."
            )

    def config(self) -> Config:
        name = f"{self}/config.yaml"
        try:
            return Config.model_validate(
                completed(config_text.parse(self.read("config.yaml"), name), self.policy)
            )
        except ValidationError as error:
            raise BadInputError(f"{name} is damaged. {error}") from None

    def model(self, name: str, kind: type[_Model]) -> _Model:
        try:
            return kind.model_validate_json(self.read(name))
        except ValidationError:
            raise BadInputError(f"{self}/{name} is damaged, or is not qfleet's.") from None

    def write_settings(self, settings: Config | TableSettings) -> None:
        if isinstance(settings, Config):
            self.write("config.yaml", config_text.dump(settings).encode())
        else:
            self.write(table_settings.FILE, settings.model_dump_json(indent=2).encode())

    def status(self) -> Status:
        """The last status written, or `lost` if its trainer has since vanished.

        It names this folder, wherever the run lay then.
        """
        try:
            status = self.model("status.json", Status)
        except (FileNotFoundError, NotADirectoryError):
            raise BadInputError(f"{self} is not a run folder: it has no status.json.") from None
        return status.model_copy(update={"run": self.label}).checked()

    def write_status(self, status: Status) -> None:
        self.write("status.json", status.model_dump_json().encode())

    def policy(self, which: Which) -> SavedPolicy | None:
        name = f"policies/{which}.safetensors"
        try:
            return SavedPolicy.from_bytes(self.read(name), f"{self}/{name}")
        except FileNotFoundError:
            return None

    def write_policy(self, which: Which, policy: SavedPolicy) -> None:
        self.write(f"policies/{which}.safetensors", policy.to_bytes())

    def has_policy(self, which: Which) -> bool:
        return self.exists(f"policies/{which}.safetensors")

    def send(self, command: Command) -> None:
        self.write(f"commands/{command.id}.json", command.model_dump_json().encode())

    def take_commands(self) -> list[Command]:
        commands = []
        for name in self.storage.names("commands"):
            if name.endswith(".json"):
                with suppress(BadInputError):
                    commands.append(self.model(f"commands/{name}", Command))
                self.delete(f"commands/{name}")
        return commands

    def history(self) -> list[dict[str, Any]]:
        """The recorded statuses in order, without those that a resume rolled back."""
        rows: list[dict[str, Any]] = []
        for name in self.storage.names("metrics"):
            if not name.endswith(".jsonl"):
                continue
            for row in map(from_json, self.read(f"metrics/{name}").splitlines()):
                while rows and rows[-1]["train_seconds"] > row["train_seconds"]:
                    rows.pop()
                rows.append(row)
        return rows
