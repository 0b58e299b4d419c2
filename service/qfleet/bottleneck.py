"""Which role limits a run, and what to change."""

import math
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from qfleet.status import Status

Bottleneck = Literal["actors", "learner", "replay"]

_FULL = 0.85
"""A role this busy has nothing to spare, since some of its time goes on messages."""
_SATURATED = 0.5
_IDLE = 0.1
_MOST_GROWTH = 4


def busiest(actors: float, learner: float, replay: float) -> Bottleneck:
    """The rate limiter makes the others wait for the slowest role, so that is the busiest."""
    # Even an idle replay answers reports. With no other work, experience is what is missing.
    replay = replay if replay > _IDLE else 0
    shares: dict[Bottleneck, float] = {"actors": actors, "learner": learner, "replay": replay}
    return max(shares, key=shares.__getitem__)


def advised_actors(status: "Status") -> int | None:
    """The count at which the actors would just keep up with the learner and the replay."""
    others = max(status.learner_busy, status.replay_busy)
    if not (status.actors and status.learner_busy and status.actors_busy):
        return None
    if status.bottleneck == "actors":
        growth = min(_MOST_GROWTH, max(1, _FULL / others))
    else:
        growth = min(1, status.actors_busy / others / _FULL)
    return math.ceil(status.actors * growth)


def advice(status: "Status") -> str | None:
    s = status
    if s.state != "running" or s.recovering or s.waiting_for or s.bottleneck is None:
        return None
    if s.trainer and {process.pid for process in s.processes} == {s.trainer.pid}:
        return "the roles take turns in one process: drop --serial to run them at once"
    idle = f"learner idle {1 - s.learner_busy:.0%}"
    if s.bottleneck == "actors" and (absent := s.actors_wanted - s.actors) > 0:
        return f"{idle}: waiting for {_actors(absent)}" + (", so add machines" if s.missing else "")
    if not s.updates:
        return "the replay is warming up, and the learner waits for replay.warmup_transitions"
    if max(s.actors_busy, s.learner_busy, s.replay_busy) < _SATURATED:
        return (
            "every role mostly waits for messages or cores: raise learner.prefetch_batches or "
            "actors.envs_per_actor, or add cores"
        )
    count = advised_actors(s)
    if s.bottleneck == "replay":
        shards = sum(process.role == "replay" for process in s.processes)
        return (
            f"replay busy {s.replay_busy:.0%}: raise learner.prefetch_batches or learner.cache_gb, "
            f"or start a run with replay.shards={2 * shards}"
        )
    if s.bottleneck == "learner":
        faster = "take a faster GPU" if s.device == "cuda" else "give the learner a GPU"
        fewer = f"; {_actors(count)} would do" if count and count < s.actors else ""
        idle = f"actors idle {1 - s.actors_busy:.0%}"
        return f"{idle}: {faster} or lower replay.samples_per_insert{fewer}"
    if count == s.actors:
        return f"{idle}: the roles are in balance"
    return f"{idle}: scale to {_actors(count or _MOST_GROWTH * s.actors)}"


def _actors(count: int) -> str:
    return f"{count} actor" + "s" * (count != 1)
