"""`qfleet.train_seeds`: one config, several seeds, one folder."""

import re
import time
from collections.abc import Sequence
from typing import Any

from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status
from qfleet.runs.storage import Location
from qfleet.settings.sources import Source
from qfleet.training.supervisor import STOPPED_BY_CALLBACK
from qfleet.training.train import train
from qfleet_core import config_text
from qfleet_core.config_text import Overrides
from qfleet_core.errors import BadInputError, TrainingError

_MAX_SEEDS = 1000


def parse_seeds(text: str) -> list[int]:
    """Reads "0,1,2", "0-4" or a mixture."""
    seeds: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise BadInputError(f"--seeds {text} should be a list such as 0,1,2 or 0-4.")
        seeds += span[: _MAX_SEEDS + 1]
    return seeds


def train_seeds(
    config: Source,
    overrides: Overrides = (),
    *,
    seeds: Sequence[int],
    out: Location | None = None,
    **options: Any,
) -> list[Status]:
    """Calls `train` for each seed in turn, into `out`/seed-N, and returns the final statuses.

    It takes `train`'s other keywords too.
    The same call skips finished seeds and resumes the rest. The callback stops one seed, and
    `qfleet stop` stops them all. If a seed fails the others still train, and then TrainingError
    is raised. So it is if one is refused after another has trained.
    """
    changes = config_text.override_tree(overrides)
    if "seed" in changes:
        raise BadInputError(f"seed={changes['seed']} cannot be given together with --seeds.")
    if not 0 < len(seeds) <= _MAX_SEEDS or len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise BadInputError(
            f"--seeds should name 1 to {_MAX_SEEDS:,} seeds, each once and none negative."
        )
    parent = RunFolder.for_output(out, suffix="-seeds")
    if parent.exists("status.json"):
        raise BadInputError(f"{parent} holds a single run. Choose another --out for --seeds.")

    statuses: list[Status] = []
    failures: list[str] = []
    began = time.time()
    for seed in seeds:
        name = _folder_name(parent, seed, on_redis=options.get("redis") is not None)
        try:
            status = train(config, changes | {"seed": int(seed)}, out=f"{parent}/{name}", **options)
        except (BadInputError, TrainingError) as error:
            trained = failures or any(status.time >= began for status in statuses)
            if isinstance(error, BadInputError) and not trained:
                raise
            failures.append(f"Seed {seed} failed. {error}")
            continue
        statuses.append(status)
        if status.state == "stopped" and status.reason != STOPPED_BY_CALLBACK:
            break
    if failures:
        raise TrainingError("\n".join([*failures, f"All the seeds are in {parent}."]))
    return statuses


def _folder_name(parent: RunFolder, seed: int, on_redis: bool) -> str:
    """A Redis board knows a run by this name alone, so there it includes the parent's."""
    plain = f"seed-{seed}"
    existing = (name for name in parent.storage.names() if f"-{name}".endswith(f"-{plain}"))
    return next(existing, f"{parent.name}-{plain}" if on_redis else plain)
