"""A run's files: its config, status, metrics history and policies."""

import json
import os
from pathlib import Path
from typing import Any, Literal

from qfleet.status import Status
from qfleet_core.errors import BadInputError
from qfleet_core.saved_policy import SavedPolicy

Which = Literal["best", "latest"]


class RunFolder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.path = Path(location).expanduser().resolve()

    def __str__(self) -> str:
        return str(self.path)

    def write(self, name: str, data: bytes) -> None:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(path.name + ".partial")
        partial.write_bytes(data)
        partial.replace(path)

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def exists(self, name: str) -> bool:
        return (self.path / name).exists()

    def status(self) -> Status:
        if not self.exists("status.json"):
            raise BadInputError(f"{self} is not a run folder.")
        return Status.model_validate_json(self.read("status.json"))

    def require_empty(self) -> None:
        if self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise BadInputError(f"{self} already holds something. Choose another --out.")

    def write_status(self, status: Status) -> None:
        self.write("status.json", status.model_dump_json().encode())

    def write_policy(self, which: Which, policy: SavedPolicy) -> None:
        self.write(f"policies/{which}.safetensors", policy.to_bytes())

    def history(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.read("metrics.jsonl").splitlines()]

    def record(self, status: Status) -> None:
        with (self.path / "metrics.jsonl").open("a") as history:
            history.write(status.model_dump_json(exclude={"processes"}) + "\n")
