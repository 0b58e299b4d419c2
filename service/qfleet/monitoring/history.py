"""Recording a run's metrics. Object stores cannot append, so rows go into short numbered files."""

from qfleet.monitoring import tensorboard
from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status

_ROWS_PER_FILE = 100
_NOT_METRICS = {"processes", "trainer", "notices", "metrics_url", "run", "preset", "reason"}


class History:
    """Keeps each evaluation, and a row a second, thinning to one in 30 s as the run grows long."""

    def __init__(self, folder: RunFolder, epoch: int) -> None:
        self._folder, self._epoch = folder, epoch
        self._rows: list[str] = []
        self._files = self._written = 0
        self._last: Status | None = None
        self._events: list[tensorboard.Event] = []
        self._event_files = 0
        self._events_due_seconds = 0.0

    def add(self, status: Status) -> None:
        last, gap = self._last, min(30.0, status.train_seconds / 500)
        if status.state != "starting" and (
            last is None
            or not status.live
            or status.evaluations != last.evaluations
            or status.train_seconds > last.train_seconds + gap
        ):
            self._rows.append(status.model_dump_json(exclude=_NOT_METRICS) + "\n")
            # The first row of a resumed run repeats an evaluation that is already recorded.
            evaluated = status.evaluations != last.evaluations if last else self._epoch == 1
            self._events += [] if last else [tensorboard.session_start(status)]
            self._events.append(tensorboard.scalars(status, evaluated))
            self._last = status

    def flush(self) -> None:
        """Writes the new rows. If that fails they are kept for the next call."""
        self._flush_rows()
        self._flush_events()

    def _flush_rows(self) -> None:
        if len(self._rows) == self._written:
            return
        name = f"metrics/{self._epoch:06d}-{self._files:06d}.jsonl"
        self._folder.write(name, "".join(self._rows).encode())
        self._written = len(self._rows)
        if self._written >= _ROWS_PER_FILE:
            self._rows, self._written, self._files = [], 0, self._files + 1

    def _flush_events(self) -> None:
        """A running TensorBoard never rereads a file, so each is written once, ever more seldom."""
        last = self._last
        if not (last and self._events):
            return
        if last.live and last.train_seconds < self._events_due_seconds:
            return
        name = f"tensorboard/events.out.tfevents.{self._epoch:06d}.{self._event_files:06d}"
        self._folder.write(name, tensorboard.event_file(self._events))
        self._events, self._event_files = [], self._event_files + 1
        self._events_due_seconds = last.train_seconds + min(max(5.0, last.train_seconds / 20), 600)
