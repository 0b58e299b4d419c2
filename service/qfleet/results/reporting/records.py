"""Finding runs, and reading what a report needs of each."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfleet.results import atari_scores
from qfleet.runs.folder import LITTER, RunFolder
from qfleet.runs.status import Status
from qfleet.runs.storage import Location
from qfleet.user_code.lineage import Lineage
from qfleet_core.config import Config
from qfleet_core.config_text import leaves
from qfleet_core.errors import BadInputError
from qfleet_core.spec import Array

_MOST_RUNS = 2000
_MOST_SEARCHED = 50_000
_METRICS = ("last_eval_score", "train_score", "env_steps_per_second")


@dataclass(frozen=True)
class Series:
    """One metric of one run. Each array is [points]."""

    env_steps: Array
    train_seconds: Array
    values: Array


@dataclass(frozen=True)
class Record:
    location: str
    status: Status
    settings: dict[str, Any] | None
    """Each config key that has an effect. A table has no config."""
    series: dict[str, Series]
    lineage: Lineage | None = None
    """None if the run was stored by a release that kept no such record."""
    reference: atari_scores.Reference | None = None
    not_normalised: str | None = None
    """Why an Atari game has no reference."""

    @property
    def score(self) -> float | None:
        """The best policy's on fresh episodes, or else the last evaluation.

        The best evaluation was picked for being high, and so flatters.
        """
        fresh = self.status.fresh_score
        return self.status.last_eval_score if fresh is None else fresh


def read_records(locations: Sequence[Location]) -> list[Record]:
    if not locations:
        raise BadInputError("A report needs at least one run.")
    folders: dict[str, RunFolder] = {}
    for location in locations:
        found = list(_runs_in(RunFolder(location)))
        if not found:
            raise BadInputError(f"{location} is not a run folder, and holds none.")
        folders |= {str(folder): folder for folder in found}
    if len(folders) > _MOST_RUNS:
        raise BadInputError(f"A report takes at most {_MOST_RUNS:,} runs, not {len(folders):,}.")
    with ThreadPoolExecutor(8) as pool:  # a bucket answers slowly, but many at once
        return list(pool.map(_read, folders.values()))


def _runs_in(top: RunFolder) -> Iterator[RunFolder]:
    """At any depth, but for hidden folders. One that several links lead to is searched once."""
    waiting, seen = [top], {str(top)}
    while waiting:
        folder = waiting.pop()
        names = folder.storage.names()
        if "status.json" in names:
            yield folder
            continue
        if len(seen) + len(names) > _MOST_SEARCHED:
            raise BadInputError(
                f"{top} holds more than {_MOST_SEARCHED:,} files and folders besides its runs. "
                "Name the folders of runs themselves."
            )
        # Taken from the end, so that seed-2 comes before seed-10.
        for name in sorted(set(names) - LITTER, key=lambda name: (len(name), name), reverse=True):
            if not name.startswith(".") and str(inner := RunFolder(f"{folder}/{name}")) not in seen:
                seen.add(str(inner))
                waiting.append(inner)


def _read(folder: RunFolder) -> Record:
    status = folder.status()
    config = folder.config() if folder.exists("config.yaml") else None
    try:
        rows = folder.history()
        series = {metric: _series(rows, metric) for metric in _METRICS}
    except (ValueError, KeyError, TypeError) as error:
        raise BadInputError(f"{folder}/metrics is damaged: {error!r}") from None
    if config is None:
        return Record(folder.label, status, None, series)
    # By the settings alone: to keep only the runs that a cap happened to spare would be a bias.
    played = config.env.with_kwargs(config.eval.env_kwargs), config.eval.max_episode_steps
    scale = atari_scores.reference(*played), atari_scores.objection(*played)
    return Record(folder.label, status, _settings(config), series, Lineage.read(folder), *scale)


def _settings(config: Config) -> dict[str, Any]:
    return {key: value for key, value in leaves(config.effective()) if value != {}}


def _series(rows: list[dict[str, Any]], metric: str) -> Series:
    if metric == "last_eval_score":  # every row repeats it until the next evaluation
        counts = [0, *(row["evaluations"] for row in rows)]
        rows = [row for row, old in zip(rows, counts, strict=False) if row["evaluations"] != old]
    points = [(row["env_steps"], row["train_seconds"], row[metric]) for row in rows]
    table = np.array(points, float).reshape(-1, 3)
    return Series(*table[np.isfinite(table).all(axis=1)].T)
