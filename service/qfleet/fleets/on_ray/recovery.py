"""Giving the learner and the replay their state, at the start and after either is lost."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from qfleet.fleets.on_ray import transfers
from qfleet.fleets.on_ray.member import Member
from qfleet.fleets.on_ray.replay_shell import Published
from qfleet.fleets.on_ray.roster import Roster
from qfleet.fleets.origin import Origin
from qfleet.fleets.protocol import Report, Restart, Restored, RoleLostError
from qfleet.runs.checkpoints import Checkpoints, Manifest
from qfleet.runs.roles import Role
from qfleet_core.records import GateReport, LearnerState


class Recovery:
    """Nothing here waits for a checkpoint to be read: call it again until it is."""

    def __init__(self, roster: Roster, origin: Origin, report: Callable[[Report], None]) -> None:
        self._roster, self._origin, self._saver = roster, origin, origin.saver
        self._say, self._report = origin.say, report
        self.gate = GateReport(origin.progress.env_steps, 0, origin.progress.sampler_state)
        self.shards: list[Any] = []
        """Empty until the replay is open."""
        self.weights: Published | None = None
        """None until the learner has begun."""
        self.exhausted = False
        self._reads: dict[Role, Future[Any]] = {}
        self._lost: set[Role] = set()

    def open_replay(self, count: int) -> None:
        members = sorted(self._roster.of("replay"), key=lambda member: member.index)
        if self.shards or sum(member.started for member in members) < count:
            return
        shards, gate, lost = [each.handle for each in members], self.gate, "replay" in self._lost

        def restore(checkpoints: Checkpoints) -> Manifest | None:
            manifest = checkpoints.rewind_replay() if lost else self._origin.manifest
            return transfers.open_replay(shards, gate, checkpoints, manifest)

        if not (read := self._read(members[0], restore)):
            return
        manifest, self.shards = read.result(), shards
        if lost and manifest and manifest.shards:
            self._restored("replay", manifest.updates)
        elif lost:
            self._say("The replay has no checkpoint yet, so it starts afresh and refills first.")

    def begin_learner(self) -> None:
        learner, lost = self._roster.members.get(("learner", 0)), "learner" in self._lost
        if self.weights or not learner or not learner.started or learner.call:
            return

        def load(saved: Checkpoints) -> LearnerState | None:
            return saved.learner(saved.newest_model() if lost else self._origin.manifest)

        if not (read := self._read(learner, load)):
            return
        state = read.result()
        self._roster.call(learner, "begin", state or self._origin.weights)
        if lost and self.shards:
            self.shards[0].forgive.remote()
        if lost and state:
            self._restored("learner", state.updates)
        elif lost:
            self._say("The learner has no checkpoint yet, so it starts afresh.")

    def mourn(self, member: Member, what: str) -> None:
        """For one that has failed. The fleet fills its place."""
        if member.role not in self._roster.excused:
            self._say(f"{what}. Replacing it.")
            self._report(Restart(member.role))
            self.forget(member)

    def forget(self, member: Member) -> None:
        """What went with a member."""
        self._lost |= {member.role} if member.started else set()
        self._reads.pop(member.role, None)
        if member.role == "learner":
            self.weights, self.exhausted = None, False
        elif member.role == "replay":
            # Shards are restored together, so that they and their gate agree.
            self.shards, self.exhausted = [], False
            for other in self._roster.of("replay"):
                self._roster.dismiss(other)

    def _read(self, member: Member, job: Callable[[Checkpoints], object]) -> Future[Any] | None:
        """The job, once it is over. One that fails counts against its role, which starts again."""
        read = self._reads[member.role] = self._reads.get(member.role) or self._saver.submit(job)
        if not read.done():
            return None
        if isinstance(error := read.exception(), RoleLostError | OSError):
            failure = self._roster.fail(member, f"could not be restored: {error}")
            self.mourn(member, failure.description)
            return None
        return self._reads.pop(member.role)

    def _restored(self, role: Role, updates: int) -> None:
        self._report(Restored(updates))
        self._say(f"Restored the {role} from the checkpoint at update {updates:,}.")
