"""Holding the ratio of training to experience, whatever the hardware."""

from qfleet_core.config import Config


class RateLimiter:
    """Each insert after warm-up earns `samples_per_insert` credit, and each sample spends one.

    Sampling needs a batch's worth of credit, and inserting needs less than the slack. The slack is
    at least a batch, so one side is always open and packets of any size cannot deadlock it.
    """

    def __init__(self, config: Config) -> None:
        self._ratio = config.samples_per_insert
        self._batch_size = config.learner.batch_size
        self._slack = config.slack_samples
        self._warmup = config.warmup_transitions
        self.restart(0)

    def restart(self, stored: int) -> None:
        """Zeroes the credit. If fewer transitions are stored than warm-up asks, they come first."""
        self._earning = min(0, stored - self._warmup)
        self._samples = 0

    def forgive(self) -> None:
        """Zeroes the credit, and leaves warm-up where it is."""
        self.restart(self._warmup + self._earning)

    @property
    def credit(self) -> float:
        return self._ratio * max(0, self._earning) - self._samples

    @property
    def may_insert(self) -> bool:
        return self.credit < self._slack

    @property
    def batches_allowed(self) -> int:
        return int(self.credit // self._batch_size)

    def inserted(self, transitions: int) -> None:
        self._earning += transitions

    def sampled(self, batches: int) -> None:
        self._samples += batches * self._batch_size
