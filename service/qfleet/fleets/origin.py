"""What a fleet starts from, and whom it answers to."""

from collections.abc import Callable
from typing import NamedTuple

from qfleet.fleets.saver import Saver
from qfleet.runs.checkpoints import Manifest, Progress
from qfleet.runs.env_output import OutputLog
from qfleet_core.records import Weights


class Origin(NamedTuple):
    """Any thread may `say` or `abandon`."""

    saver: Saver
    output: OutputLog
    say: Callable[[str], None]
    abandon: Callable[[str], None]
    """Posts the run as failed, for a supervisor that no longer can."""
    epoch: int = 1
    """Counts the run's trainers, so that each one's actors get seeds of their own."""
    manifest: Manifest | None = None
    weights: Weights | None = None
    """Another run's, for when there is no checkpoint."""

    @property
    def progress(self) -> Progress:
        return self.manifest.progress if self.manifest else Progress()
