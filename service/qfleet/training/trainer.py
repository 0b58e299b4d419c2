"""One trainer's turn at a run, of a network or a table: take it, launch, supervise, clean up."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import NamedTuple

from qfleet.capacity import host
from qfleet.capacity.plan import Plan
from qfleet.fleets.origin import Origin
from qfleet.fleets.protocol import Fleet
from qfleet.fleets.saver import Saver
from qfleet.monitoring.history import History
from qfleet.monitoring.prometheus import MetricsServer
from qfleet.monitoring.terminal import Display
from qfleet.runs.checkpoints import Checkpoints, Manifest, Progress
from qfleet.runs.env_output import OutputLog
from qfleet.runs.folder import RunFolder
from qfleet.runs.lease import Lease
from qfleet.runs.status import Status
from qfleet.runs.trainer_id import TrainerId
from qfleet.training import resume
from qfleet.training.courier import Courier
from qfleet.training.interrupts import Interrupts, sparing_children
from qfleet.training.publisher import Publisher
from qfleet.training.supervisor import Callback, Supervisor, Surroundings
from qfleet.user_code.lineage import Code, Lineage
from qfleet_core.archive import DamagedFileError
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError, DivergedError, TrainingError
from qfleet_core.saved_policy import SavedPolicy
from qfleet_core.seeds import keeping_globals


class Job(NamedTuple):
    plan: Plan
    launch: Callable[[Plan, Origin], Fleet]
    settings: Config
    """As asked for, before the plan fitted them to the environment."""
    saved: Config | None
    """Those of the work that the folder already holds, if it holds any."""
    lender: resume.Lender | None = None
    preset: str | None = None
    notices: Sequence[str] = ()
    """To be said once the run is taken."""


class Trainer(ExitStack):
    """Holds all that a run opens. A signal that came is delivered once that has been closed."""

    def __init__(self, folder: RunFolder, progress: bool) -> None:
        super().__init__()
        self.enter_context(keeping_globals())
        self._folder, self._interrupts = folder, self.enter_context(Interrupts())
        display = self.enter_context(closing(Display())) if progress else None
        self._publisher = Publisher(display.say if display else None)
        self._publisher.watchers += [display.show] if display else []
        self.say = self._publisher.say

    def refusing(self) -> AbstractContextManager[None]:
        """For all that comes before training, where an error of the system is bad input."""
        return host.refusing(f"The run in {self._folder} cannot start")

    def run(self, job: Job, redis: str | None = None, callback: Callback | None = None) -> Status:
        with self.refusing():
            supervisor = self._start(job, redis, callback)
        try:
            status = supervisor.run()
        except DivergedError:
            # Or the next resume would inherit the very change that ended this one.
            self._folder.write_settings(job.plan.table or job.saved or job.settings)
            raise
        for courier in self._publisher.couriers:
            courier.close()
        assert self._folder.lease is not None
        self._folder.lease.check()
        if failure := self._publisher.couriers[0].failure:
            raise TrainingError(f"The policies and status could not be written: {failure}")
        if self._interrupts.received:  # it is about to be delivered, so no result line will follow
            self.say(
                f"Stopped at {status.env_steps:,} env steps: {status.reason}. To resume, run the "
                f"same command with --out {self._folder}"
            )
        return status

    def _start(self, job: Job, redis: str | None, callback: Callback | None) -> Supervisor:
        folder, publisher, plan, saved = self._folder, self._publisher, job.plan, job.saved
        if saved:
            resume.require_same_spaces(folder, plan)
        metrics_url, output = self._serve_metrics(plan.config), OutputLog(folder)
        lease = self._take_run(job, output, redis)
        checkpoints = Checkpoints(folder, lease.epoch, plan.config.checkpoint.keep, self.say)
        manifest = checkpoints.open()
        best = _checked_best(folder, plan, checkpoints, manifest)
        counters, lineage = self._announce(job, manifest), self._lineage(job, manifest)
        status = _first_status(folder, plan, manifest, counters).model_copy(
            update={"preset": job.preset, "metrics_url": metrics_url, "epoch": lease.epoch}
        )

        def begin() -> None:
            """The first change to the run's own files."""
            lineage.write(folder)
            folder.write_settings(plan.table or job.settings)
            if best:
                publisher.keep("best", best)
            publisher.show(status)

        # The launch can still be refused. A new run has nothing to lose, and shows at once.
        if not saved:
            begin()
        saver = self.enter_context(closing(Saver(checkpoints, self.say)))
        borrowed = job.lender.policy.weights if job.lender else None
        origin = Origin(saver, output, self.say, publisher.abandon, lease.epoch, manifest, borrowed)
        self._interrupts.hold()
        try:
            with sparing_children():
                fleet = job.launch(plan, origin)
        except BaseException as error:
            if not saved:
                publisher.show(status.ended("failed", str(error)))
            raise
        self.enter_context(closing(fleet))
        self._interrupts.hold()  # ray.init takes SIGTERM's handler for itself
        if saved:
            begin()
        around = Surroundings(lease, saver, publisher, self._interrupts, callback)
        return Supervisor(plan, fleet, around, status, counters, best)

    def _serve_metrics(self, config: Config) -> str | None:
        if config.metrics.port is None:
            return None
        server = self.enter_context(closing(MetricsServer(config.metrics)))
        self._publisher.watchers.append(server.show)
        return server.url

    def _take_run(self, job: Job, output: OutputLog, redis_url: str | None) -> Lease:
        """Takes the lease, and starts a courier for the folder and one for Redis."""
        folder, redis_board = self._folder, None
        if redis_url is not None:
            from qfleet.runs.boards.redis import RedisBoard

            redis_board = RedisBoard(redis_url, str(folder))
            try:
                redis_board.claim(str(folder), resuming=job.saved is not None)
            except OSError as error:
                if not job.saved:  # likely a wrong URL; a restarted job must outlive an outage
                    raise BadInputError(f"--redis cannot be used. {error}") from None
        with host.refusing(f"--out {folder} cannot be written"):
            lease = Lease(folder.storage, job.settings.checkpoint.lease_seconds, self.say)
        folder.lease = self.enter_context(closing(lease))
        self.callback(output.close)  # after the fleet, whose environments may print as they close
        history = History(folder, lease.epoch)
        couriers = [Courier(folder, lease, self.say, history, output)]
        couriers += [Courier(redis_board, lease, self.say)] if redis_board else []
        self._publisher.couriers = [self.enter_context(closing(courier)) for courier in couriers]
        return lease

    def _announce(self, job: Job, manifest: Manifest | None) -> Progress:
        """Says what is being resumed, and gives the counters to go on from."""
        counters, notices = Progress(), job.plan.notices
        if job.saved and manifest:
            counters, changes = manifest.progress, resume.changes(job.saved, job.settings)
            notices += [
                f"Resuming at update {manifest.updates:,} and env step {counters.env_steps:,}.",
                *(f"{key} changes from {old} to {new}." for key, (old, new) in changes.items()),
            ]
            if "actors.count" in changes:
                counters = counters.model_copy(update={"scaled_actors": None})
        elif job.saved:
            notices += ["The run has no checkpoint yet, so it starts afresh."]
        for notice in (*notices, *job.notices):
            self.say(notice)
        # Time that a kill rolled back has still been paid for.
        if (last := resume.last_status(self._folder)) and last.dollars:
            return counters.model_copy(update={"dollars": max(counters.dollars, last.dollars)})
        return counters

    def _lineage(self, job: Job, manifest: Manifest | None) -> Lineage:
        code = Code.in_use(job.plan.policy_info())
        if manifest:
            return Lineage.so_far(self._folder).resumed(code, manifest.progress.env_steps, self.say)
        return Lineage(parent=job.lender.parent if job.lender else None, code=(code,))


def _checked_best(
    folder: RunFolder, plan: Plan, checkpoints: Checkpoints, manifest: Manifest | None
) -> SavedPolicy | None:
    """The checkpoint's best policy, or a better one that was found after it was written.

    Refuses a checkpoint that the network no longer fits.
    """
    candidates = []
    with suppress(DamagedFileError):
        candidates.append(folder.policy("best"))
    if manifest:
        model = checkpoints.model(manifest)
        resume.require_same_network(plan, model.learner.tensors, "online.")
        candidates.append(model.best)
    return max(filter(None, candidates), key=lambda policy: policy.info.score or 0.0, default=None)


def _first_status(
    folder: RunFolder, plan: Plan, manifest: Manifest | None, counters: Progress
) -> Status:
    config, updates = plan.config, manifest.updates if manifest else 0
    return Status(
        run=str(folder),
        env_id=config.env.id,
        env_steps=counters.env_steps,
        updates=updates,
        samples=updates * config.learner.batch_size,
        train_seconds=counters.train_seconds,
        dollars=counters.dollars if config.cost.priced else None,
        restored_updates=updates if manifest else None,
        actors_wanted=config.actors.first_count,
        replay_budget_bytes=plan.replay_budget_bytes,
        trainer=TrainerId.own(),
    )
