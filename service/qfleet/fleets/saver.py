"""Checkpointing beside training, on one thread that restores use too, so the two never overlap."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from qfleet.fleets.protocol import RoleLostError, Snapshot
from qfleet.runs.checkpoints import Checkpoints, Model, Progress
from qfleet_core.records import ReplayFile
from qfleet_core.saved_policy import SavedPolicy

_T = TypeVar("_T")


class _AbandonedError(Exception):
    pass


class Saver:
    def __init__(self, checkpoints: Checkpoints, say: Callable[[str], None]) -> None:
        self.checkpoints, self._say = checkpoints, say
        self._thread = ThreadPoolExecutor(1, "qfleet-checkpoint")
        self._abandon = False
        self.saved_at: float | None = None
        """When the state in this trainer's newest checkpoint was captured."""
        self.took_seconds = 0.0
        """How long that checkpoint took to write."""
        self.failure: str | None = None
        """Why the last checkpoint was not written, if it was not."""
        self._saving: Future[None] | None = None

    @property
    def idle(self) -> bool:
        """Also raises whatever fatal error the last checkpoint met."""
        if self._saving and self._saving.done():
            saving, self._saving = self._saving, None
            saving.result()
        return self._saving is None

    def submit(self, job: Callable[[Checkpoints], _T]) -> Future[_T]:
        return self._thread.submit(job, self.checkpoints)

    def save(self, snapshot: Snapshot, progress: Progress, best: SavedPolicy | None) -> None:
        """Starts a checkpoint. Call it only when `idle`."""
        self._abandon = False
        self._saving = self._thread.submit(self._save, snapshot, progress, best, time.time())

    def abandon(self) -> None:
        """Gives up the checkpoint under way at its next replay file."""
        self._abandon = True

    def close(self) -> None:
        self.abandon()
        self._thread.shutdown(wait=True, cancel_futures=True)

    def _save(
        self, snapshot: Snapshot, progress: Progress, best: SavedPolicy | None, captured: float
    ) -> None:
        try:
            model, replay = Model(snapshot.learner(), best), None
            try:
                if snapshot.replay:
                    gate, shards = snapshot.replay()
                    replay = [self._until_abandoned(files) for files in shards]
                    counts = {"env_steps": gate.env_steps, "sampler_state": gate.sampler_state}
                    progress = progress.model_copy(update=counts)
                self.checkpoints.save(progress, model, replay)
            except (OSError, RoleLostError):
                if snapshot.replay:  # the model need not share the replay's fate
                    self.checkpoints.save(progress, model, None)
                raise
        except _AbandonedError:
            pass
        except (OSError, RoleLostError) as error:
            if self.failure is None:
                self._say(f"A checkpoint could not be written whole: {error}")
            self.failure = str(error)
        else:
            self.saved_at, self.failure = captured, None
            self.took_seconds = time.time() - captured

    def _until_abandoned(self, files: Iterable[ReplayFile]) -> Iterator[ReplayFile]:
        for file in files:
            if self._abandon:
                raise _AbandonedError
            yield file
