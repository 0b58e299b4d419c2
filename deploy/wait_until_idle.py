"""Returns once the Ray cluster has had no job for a while. release.sh runs it on the head."""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import PurePath

import psutil

from qfleet.cloud.jobs import JobServer, TokenRefusedError
from qfleet_core.errors import BadInputError


def has_a_job(address: str) -> bool:
    """Without an answer from Ray, the head's processes decide, so a broken cluster goes too."""
    try:
        return JobServer(address).has_a_job()
    except TokenRefusedError:
        raise
    except BadInputError:
        return any(is_a_job(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))


def is_a_job(command: list[str]) -> bool:
    """A trainer, or the process in which Ray runs any submitted job."""
    words = [PurePath(word).name for word in command]
    supervises = any(word.startswith("ray::JobSupervisor") for word in words[:1])
    return supervises or ("qfleet", "train") in itertools.pairwise(words)


def wait_until_idle(busy: Callable[[], bool], idle_seconds: float) -> None:
    busy_at = time.monotonic()
    while True:
        if busy():
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at >= idle_seconds:
            return
        time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--address", default="http://127.0.0.1:8265")
    parser.add_argument("--check", action="store_true", help="only see that Ray takes the token")
    options = parser.parse_args()
    try:
        if options.check:
            JobServer(options.address)
        else:
            print(f"Waiting until the cluster has had no job for {options.minutes:g} minutes.")
            wait_until_idle(lambda: has_a_job(options.address), options.minutes * 60)
    except BadInputError as error:
        parser.exit(2, f"{error} The machines will not be released.\n")


if __name__ == "__main__":
    main()
