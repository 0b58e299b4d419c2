"""Recording a run's metrics. Object stores cannot append, so rows go into short numbered files."""

from qfleet.run_folder import RunFolder
from qfleet.status import Status

_ROWS_PER_FILE = 100
_NOT_METRICS = {"processes", "trainer", "notices", "metrics_url", "run", "reason"}


class History:
    """Keeps each evaluation, and a row a second, thinning to one in 30 s as the run grows long."""

    def __init__(self, folder: RunFolder, epoch: int) -> None:
        self._folder, self._epoch = folder, epoch
        self._rows: list[str] = []
        self._files = self._written = 0
        self._last: Status | None = None

    def add(self, status: Status) -> None:
        last, gap = self._last, min(30.0, status.train_seconds / 500)
        if status.state != "starting" and (
            last is None
            or not status.live
            or status.evaluations != last.evaluations
            or status.train_seconds > last.train_seconds + gap
        ):
            self._rows.append(status.model_dump_json(exclude=_NOT_METRICS) + "\n")
            self._last = status

    def flush(self) -> None:
        """Writes the new rows. If that fails they are kept for the next call."""
        if len(self._rows) == self._written:
            return
        name = f"metrics/{self._epoch:06d}-{self._files:06d}.jsonl"
        self._folder.write(name, "".join(self._rows).encode())
        self._written = len(self._rows)
        if self._written >= _ROWS_PER_FILE:
            self._rows, self._written, self._files = [], 0, self._files + 1
