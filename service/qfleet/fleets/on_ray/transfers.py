"""Moving checkpoints to and from the roles. Only the supervisor touches the run folder."""

from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from rich.text import Text

from qfleet.fleets.protocol import RoleLostError, Snapshot
from qfleet.runs.checkpoints import Checkpoints, Manifest
from qfleet_core.errors import TrainingError
from qfleet_core.records import GateReport, ReplayFile

_TIMEOUT_SECONDS = 600.0


def plain(error: RayError) -> str:
    """The error with its remote traceback, without the colours that Ray adds."""
    return Text.from_ansi(str(error)).plain


def fetch(call: Any, timeout: float = _TIMEOUT_SECONDS, failing: type = TrainingError) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except RayError as error:
        if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
            known = isinstance(error.cause, TrainingError)
            raise (error.cause if known else failing(plain(error))) from None
        raise RoleLostError(f"a role did not answer ({type(error).__name__})") from None


def snapshot(learner: Any, shards: list[Any], saved_keys: Sequence[int] | None) -> Snapshot:
    def gate(keys: Sequence[int]) -> GateReport:
        # The gate's shard comes last, so that it has counted all that the others hold.
        fetch([shard.snapshot.remote(key) for shard, key in zip(shards[1:], keys[1:], strict=True)])
        report: GateReport = fetch(shards[0].snapshot.remote(keys[0]))
        return report

    def files(shard: Any) -> Iterator[ReplayFile]:
        while file := fetch(shard.next_file.remote()):
            yield file

    state = learner.state.remote()
    if saved_keys is None:
        return Snapshot(lambda: fetch(state))
    return Snapshot(lambda: fetch(state), lambda: (gate(saved_keys), list(map(files, shards))))


def open_replay(
    shards: list[Any], gate: GateReport, checkpoints: Checkpoints, manifest: Manifest | None
) -> Manifest | None:
    """Fills new shards from the checkpoint, and opens their gate at the run's counts."""
    held = checkpoints.load_replay(manifest, lambda i, data: fetch(shards[i].load.remote(data)))
    fetch([s.open.remote(shards, gate.env_steps, held, gate.sampler_state) for s in shards])
    return manifest
