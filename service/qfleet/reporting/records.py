"""Finding runs, and reading what a report needs of each."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfleet import atari_scores
from qfleet.config_text import leaves
from qfleet.run_folder import RunFolder
from qfleet.status import Status
from qfleet.storage import Location
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError
from qfleet_core.spec import Array

_MOST_RUNS = 2000
_LEVELS_SEARCHED = 2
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
    reference: atari_scores.Reference | None

    @property
    def score(self) -> float | None:
        """The last evaluation. The best one was picked for being high, and so flatters."""
        return self.status.last_eval_score


def read_records(locations: Sequence[Location]) -> list[Record]:
    if not locations:
        raise BadInputError("A report needs at least one run.")
    folders: dict[str, RunFolder] = {}
    for location in locations:
        found = list(_runs_in(RunFolder(location), _LEVELS_SEARCHED))
        if not found:
            raise BadInputError(f"{location} is not a run folder, and holds none.")
        folders |= {str(folder): folder for folder in found}
    if len(folders) > _MOST_RUNS:
        raise BadInputError(f"A report takes at most {_MOST_RUNS:,} runs, not {len(folders):,}.")
    with ThreadPoolExecutor(8) as pool:  # a bucket answers slowly, but many at once
        return list(pool.map(_read, folders.values()))


def _runs_in(folder: RunFolder, levels: int) -> Iterator[RunFolder]:
    names = folder.storage.names()
    if "status.json" in names:
        yield folder
    elif levels:
        for name in sorted(names, key=lambda name: (len(name), name)):  # seed-2 before seed-10
            yield from _runs_in(RunFolder(f"{folder}/{name}"), levels - 1)


def _read(folder: RunFolder) -> Record:
    status = folder.status()
    config = folder.config() if folder.exists("config.yaml") else None
    try:
        rows = folder.history()
        series = {metric: _series(rows, metric) for metric in _METRICS}
    except (ValueError, KeyError, TypeError) as error:
        raise BadInputError(f"{folder}/metrics is damaged: {error!r}") from None
    if config is None:
        return Record(str(folder), status, None, series, None)
    played = config.env.with_kwargs(config.eval.env_kwargs)
    reference = atari_scores.reference(played)
    return Record(str(folder), status, _settings(config), series, reference)


def _settings(config: Config) -> dict[str, Any]:
    inert = config.inert_keys()
    tree = config.model_dump(mode="json")
    return {
        key: value
        for key, value in leaves(tree)
        if value != {} and ".".join(key.split(".")[:2]) not in inert
    }


def _series(rows: list[dict[str, Any]], metric: str) -> Series:
    if metric == "last_eval_score":  # every row repeats it until the next evaluation
        counts = [0, *(row["evaluations"] for row in rows)]
        rows = [row for row, old in zip(rows, counts, strict=False) if row["evaluations"] != old]
    points = [(row["env_steps"], row["train_seconds"], row[metric]) for row in rows]
    table = np.array(points, float).reshape(-1, 3)
    return Series(*table[np.isfinite(table).all(axis=1)].T)
