"""Writing, finding and collecting checkpoints.

A checkpoint is the files that its manifest names. They have names never used before, and the
manifest is written last, so a checkpoint is whole or does not exist. Replay segments are shared
between checkpoints, and go when no kept manifest names them.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from qfleet.runs.folder import RunFolder
from qfleet_core import archive
from qfleet_core.archive import DamagedFileError
from qfleet_core.errors import BadInputError
from qfleet_core.records import LearnerState, ReplayFile
from qfleet_core.saved_policy import SavedPolicy

_MANIFEST = ".manifest.safetensors"


class Progress(BaseModel, frozen=True):
    """The supervisor's part of a checkpoint. Schedules follow from `env_steps`."""

    env_steps: int = 0
    episodes: int = 0
    train_seconds: float = 0.0
    dollars: float = 0.0
    recent_scores: tuple[float, ...] = ()
    evaluations: int = 0
    last_eval_score: float | None = None
    next_evaluation_env_steps: int | None = None
    compared_episodes: int | None = None
    """How many of the run's fixed episodes the best policy's score is from."""
    restarts: dict[str, int] = {}
    scaled_actors: int | None = None
    """The count that `qfleet scale` last set."""
    sampler_state: dict[str, Any] | None = None


class ShardFiles(BaseModel, frozen=True):
    segments: dict[str, int] = {}
    """In order, each with the key after its last transition."""
    state: str

    @property
    def names(self) -> list[str]:
        return [*self.segments, self.state]


class Manifest(BaseModel, frozen=True):
    name: str
    updates: int
    progress: Progress
    model: str
    shards: tuple[ShardFiles, ...]
    """Empty if no replay had been saved yet."""

    @property
    def names(self) -> list[str]:
        return [self.name, self.model, *(name for shard in self.shards for name in shard.names)]


class Model(NamedTuple):
    learner: LearnerState
    best: SavedPolicy | None


class Checkpoints:
    """One thread at a time may use it."""

    def __init__(
        self, folder: RunFolder, epoch: int, keep: int, say: Callable[[str], None]
    ) -> None:
        self._folder, self._epoch, self._keep, self._say = folder, epoch, keep, say
        self._numbers = itertools.count(1)
        self._kept: list[Manifest] = []
        self._base: tuple[ShardFiles, ...] = ()
        """The saved form of the live replay, which the next checkpoint adds to."""

    def open(self) -> Manifest | None:
        """Reads the manifests, and gives the checkpoint to resume from."""
        names = [name for name in self._folder.storage.names("checkpoints") if _MANIFEST in name]
        for name in names:
            try:
                description, _ = self._unpack(f"checkpoints/{name}")
                self._kept.append(Manifest.model_validate(description))
            except DamagedFileError as error:
                self._say(f"Skipping a checkpoint. {error}")
        manifest = self.rewind_replay()
        if names and not manifest:
            raise BadInputError(
                f"Every checkpoint in {self._folder} is damaged. Start a new run from its policy "
                "with --from and another --out."
            )
        return manifest

    def rewind_replay(self) -> Manifest | None:
        """The newest checkpoint that is whole, from which the replay is about to be restored.

        If a shared segment has spoilt them all, it is the newest model with no replay.
        """
        manifest = self._newest(lambda each: each.names[1:])
        if manifest:
            del self._kept[self._kept.index(manifest) + 1 :]
        elif manifest := self.newest_model():
            self._say("No saved replay is whole. It will be refilled before any update.")
            manifest = manifest.model_copy(update={"shards": ()})
        self._base = manifest.shards if manifest else ()
        return manifest

    def newest_model(self) -> Manifest | None:
        return self._newest(lambda each: [each.model])

    def model(self, manifest: Manifest) -> Model:
        _, tensors = self._unpack(manifest.model)
        best = tensors.pop("best_policy", None)
        policy = None if best is None else SavedPolicy.from_bytes(best.tobytes(), manifest.model)
        return Model(LearnerState(manifest.updates, tensors), policy)

    def learner(self, manifest: Manifest | None) -> LearnerState | None:
        return self.model(manifest).learner if manifest else None

    def load_replay(self, manifest: Manifest | None, load: Callable[[int, bytes], int]) -> int:
        """`load` takes each file into a shard, and gives that one's size. This gives their sum."""
        shards = enumerate(manifest.shards if manifest else ())
        sizes = {i: load(i, self._folder.read(name)) for i, shard in shards for name in shard.names}
        return sum(sizes.values())

    def saved_keys(self, shard: int) -> int:
        """The key from which this shard's transitions are not yet saved."""
        return max(self._base[shard].segments.values(), default=0) if self._base else 0

    def save(
        self, progress: Progress, model: Model, replay: Sequence[Iterable[ReplayFile]] | None
    ) -> None:
        """Writes a checkpoint. Without `replay`, it shares the last one's."""
        stem = f"{self._epoch:06d}-{next(self._numbers):08d}"
        tensors = dict(model.learner.tensors)
        if model.best:
            tensors["best_policy"] = np.frombuffer(model.best.to_bytes(), np.uint8)
        model_name = f"checkpoints/{stem}.model.safetensors"
        try:
            self._folder.write(model_name, archive.pack({"kind": "model"}, tensors))
            shards = self._base
            if replay is not None:
                shards = tuple(self._save_shard(stem, *each) for each in enumerate(replay))
        except OSError:
            self._collect()  # gives a full disk its space back
            raise
        manifest = Manifest(
            name=f"checkpoints/{stem}{_MANIFEST}",
            updates=model.learner.updates,
            progress=progress,
            model=model_name,
            shards=shards,
        )
        self._folder.write(manifest.name, archive.pack(manifest.model_dump(mode="json"), {}))
        self._base, self._kept = shards, [*self._kept, manifest][-self._keep :]
        self._collect()

    def _save_shard(self, stem: str, index: int, files: Iterable[ReplayFile]) -> ShardFiles:
        segments = dict(self._base[index].segments) if self._base else {}
        state = f"checkpoints/{stem}.shard{index}.safetensors"
        for file in files:
            if file.is_segment:
                name = f"replay/{stem}.shard{index}.{file.keys.start:012d}.safetensors"
                segments[name] = file.keys.stop
            else:
                name = state
                segments = {n: stop for n, stop in segments.items() if stop > file.keys.start}
            self._folder.write(name, file.data)
        return ShardFiles(segments=segments, state=state)

    def _collect(self) -> None:
        with suppress(OSError):  # the next checkpoint tries again
            for name in self._garbage():
                self._folder.delete(name)

    def _garbage(self) -> list[str]:
        """Manifests come first, so that none outlives its files."""
        needed = {name for manifest in self._kept for name in manifest.names}
        later_epochs = f"{self._epoch + 1:06d}"
        unneeded = [
            f"{folder}/{name}"
            for folder in ("checkpoints", "replay")
            for name in self._folder.storage.names(folder)
            if name[:6].isdigit() and name < later_epochs and f"{folder}/{name}" not in needed
        ]
        return sorted(unneeded, key=lambda name: _MANIFEST not in name)

    def _newest(self, files: Callable[[Manifest], list[str]]) -> Manifest | None:
        for manifest in reversed(self._kept):
            try:
                for name in files(manifest):
                    self._unpack(name)
            except DamagedFileError as error:
                self._say(f"Skipping the checkpoint at update {manifest.updates:,}. {error}")
            else:
                return manifest
        return None

    def _unpack(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            return archive.unpack(self._folder.read(name), name)
        except FileNotFoundError:
            raise DamagedFileError(f"{name} is missing.") from None
