"""Returns once the Ray cluster has had no job for a while. release.sh runs it on the head."""

import argparse
import time
from collections.abc import Callable

from ray.job_submission import JobSubmissionClient


def has_a_job(address: str) -> bool:
    """A Ray that does not answer has none, so that a broken cluster is released too."""
    try:
        jobs = JobSubmissionClient(address).list_jobs()
    except (OSError, RuntimeError):
        return False
    return not all(job.status.is_terminal() for job in jobs)


def wait_until_idle(busy: Callable[[], bool], idle_seconds: float) -> None:
    busy_at = time.monotonic()
    while True:
        if busy():
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at >= idle_seconds:
            return
        time.sleep(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--address", default="http://127.0.0.1:8265")
    options = parser.parse_args()
    wait_until_idle(lambda: has_a_job(options.address), options.minutes * 60)
