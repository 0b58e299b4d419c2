"""What another process needs in order to make the environment that this one would."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


@dataclass(frozen=True)
class ProcessSetup:
    folder: Path | None
    import_paths: list[str]
    command_line: list[str]
    from_script: bytes
    """What a script or notebook defined or registered. Unpickled once its imports can be met."""

    @classmethod
    def here(cls, named: Iterable[str], registration: EnvSpec | None) -> "ProcessSetup":
        """`named` are the `module:name` paths in use. `registration` is one that none imports."""
        main = vars(sys.modules["__main__"])
        paths = (path.partition(":") for path in named)
        defined = {n: main[n] for module, _, n in paths if module == "__main__" and n in main}
        folder = None
        with suppress(FileNotFoundError):  # Ray replaces a job's folder, and gives workers the new
            folder = Path.cwd()
        import_paths = [str(Path(folder or "", entry)) for entry in sys.path]
        return cls(folder, import_paths, list(sys.argv), cloudpickle.dumps((defined, registration)))

    def enter(self) -> None:
        """Before any of the user's code is imported."""
        with suppress(OSError):  # another machine may have no such folder
            os.chdir(self.folder or ".")
        sys.path += [path for path in self.import_paths if path not in sys.path]
        sys.argv = list(self.command_line)

    def define(self) -> None:
        defined, registration = cloudpickle.loads(self.from_script)
        vars(sys.modules["__main__"]).update(defined)
        if registration:
            gym.registry[registration.id] = registration
