"""Runs that are repeats of one experiment, and what they add up to."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from qfleet.results import statistics
from qfleet.results.reporting.records import Record
from qfleet.user_code.lineage import UNRECORDED
from qfleet_core.spec import Array

# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = ("seed", "env.id", "checkpoint.", "cost.", "metrics.", "supervision.")
_GRID_POINTS = 200


@dataclass(frozen=True)
class Variant:
    """One config, parent and code, on any number of environments and seeds."""

    index: int
    name: str
    settings: dict[str, Any]
    """With the facts of its lineage."""
    records: list[Record]

    def on(self, env_id: str) -> list[Record]:
        return [record for record in self.records if record.status.env_id == env_id]


@dataclass(frozen=True)
class Summary:
    """An interquartile mean of runs' scores."""

    variant: Variant
    value: float
    interval: statistics.Interval | None
    runs: int
    games: frozenset[str]


@dataclass(frozen=True)
class Band:
    """The mean of several curves. Each array ends in [points]."""

    x: Array
    mean: Array
    ends: Array | None
    complete_until: float
    """Beyond this, runs that have ended count with their last value."""


def group(records: Sequence[Record]) -> list[Variant]:
    by_config: dict[str, dict[str | None, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        # Nothing says how a table was made, so it is never taken for a repeat of another.
        settings = _essential(record) if record.settings else record.location
        lineage = record.lineage.identity() if record.lineage else None
        by_config[json.dumps(settings, sort_keys=True)][lineage].append(record)
    named = [
        (_name(members, [others[0] for others in alike.values()]), members)
        for alike in by_config.values()
        for members in alike.values()
    ]
    uses = Counter(name for name, _ in named)
    return [
        Variant(
            i,
            name if uses[name] == 1 else f"{name} #{i + 1}",
            _facts(members[0]) | _essential(members[0]),
            members,
        )
        for i, (name, members) in enumerate(named)
    ]


def _name(members: Sequence[Record], same_config: Sequence[Record]) -> str:
    """The runs' folder, their parent, and whatever else sets them apart from the same config."""
    first, facts = members[0], _facts(members[0])
    # Beside a run that has no record, every fact would differ, and that lack is the reason.
    recorded = [_facts(other) for other in same_config if other.lineage]
    apart = {key for key in facts for other in recorded if other.get(key) != facts[key]}
    if (first.lineage and first.lineage.parent) or len(recorded) < len(same_config) > 1:
        apart.add("parent")
    folder = shared_folder(members).rpartition("/")[2] or "runs"
    return " · ".join([folder, *(text for key, text in facts.items() if key in apart)])


def _facts(record: Record) -> dict[str, str]:
    if not record.settings:
        return {}
    return record.lineage.facts() if record.lineage else UNRECORDED


def shared_folder(records: Sequence[Record]) -> str:
    levels = zip(*(record.location.split("/") for record in records), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _essential(record: Record) -> dict[str, Any]:
    settings = record.settings or {}
    return {key: value for key, value in settings.items() if not key.startswith(_INCIDENTAL)}


def differences(variants: Sequence[Variant]) -> dict[str, list[str | None]]:
    """For each key on which the variants differ, each one's value as JSON, or None if unused."""
    keys = dict.fromkeys(key for variant in variants for key in variant.settings)
    table = {
        key: [
            json.dumps(v.settings[key], ensure_ascii=False) if key in v.settings else None
            for v in variants
        ]
        for key in keys
    }
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def raw_summary(variant: Variant, env_id: str) -> Summary | None:
    scores = [record.score for record in variant.on(env_id) if record.score is not None]
    return _summary(variant, {env_id: scores} if scores else {})


def atari_summary(variant: Variant) -> Summary | None:
    """Across games, in human-normalised scores."""
    games = defaultdict(list)
    for record in variant.records:
        if record.reference and record.score is not None:
            games[record.status.env_id].append(record.reference.normalise(record.score))
    return _summary(variant, games)


def _summary(variant: Variant, games: dict[str, list[float]]) -> Summary | None:
    if not games:
        return None
    arrays = [np.array(scores) for scores in games.values()]
    pooled = np.concatenate(arrays)
    ends = statistics.bootstrap_interval(arrays, statistics.interquartile_mean)
    interval = None if ends is None else (float(ends[0]), float(ends[1]))
    value = float(statistics.interquartile_mean(pooled))
    return Summary(variant, value, interval, len(pooled), frozenset(games))


def thin(x: Array, y: Array) -> tuple[Array, Array]:
    """At most `_GRID_POINTS` points, each the mean of a stretch of neighbours."""
    if len(x) <= _GRID_POINTS:
        return x, y
    stretch = np.arange(len(x)) * _GRID_POINTS // len(x)
    sizes = np.bincount(stretch)
    return np.bincount(stretch, x) / sizes, np.bincount(stretch, y) / sizes


def band(curves: Sequence[tuple[Array, Array]]) -> Band:
    """From where every curve has begun to where the last one ends.

    A curve that ends early keeps its last value. Dropping it would make the mean fall each time
    that a seed reached `stop.score`.
    """
    first, lasts = max(x[0] for x, _ in curves), [x[-1] for x, _ in curves]
    grid = np.unique(np.concatenate([x[x >= first] for x, _ in curves]))
    if len(grid) > _GRID_POINTS:
        grid = np.linspace(first, max(lasts), _GRID_POINTS)
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    ends = statistics.bootstrap_interval([values], statistics.mean)
    return Band(grid, statistics.mean(values), ends, min(lasts))
