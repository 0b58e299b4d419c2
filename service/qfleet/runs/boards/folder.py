"""The run folder as a board."""

from contextlib import suppress

from pydantic import ValidationError

from qfleet.runs.boards.board import Command
from qfleet.runs.folder import RunFolder, Which


class FolderBoard:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.status, self.post_status = folder.status, folder.write_status
        self.policy, self.post_policy = folder.policy, folder.write_policy

    def __str__(self) -> str:
        return str(self._folder)

    def has_policy(self, which: Which) -> bool:
        return self._folder.exists(f"policies/{which}.safetensors")

    def send(self, command: Command) -> None:
        self._folder.write(f"commands/{command.id}.json", command.model_dump_json().encode())

    def take_commands(self) -> list[Command]:
        commands = []
        for name in self._folder.storage.names("commands"):
            if name.endswith(".json"):
                with suppress(ValidationError):
                    commands.append(
                        Command.model_validate_json(self._folder.read(f"commands/{name}"))
                    )
                self._folder.delete(f"commands/{name}")
        return commands
