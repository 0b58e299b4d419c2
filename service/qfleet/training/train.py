"""`qfleet.train`: check, take the run, launch, supervise, clean up."""

from contextlib import ExitStack, closing, suppress

from qfleet.capacity import host
from qfleet.capacity.plan import Plan
from qfleet.fleets.launch import Launcher
from qfleet.fleets.protocol import Origin
from qfleet.fleets.saver import Saver
from qfleet.monitoring.history import History
from qfleet.monitoring.prometheus import MetricsServer
from qfleet.monitoring.terminal import Display
from qfleet.runs.boards.folder import FolderBoard
from qfleet.runs.checkpoints import Checkpoints, Manifest, Progress
from qfleet.runs.env_output import OutputLog
from qfleet.runs.folder import RunFolder
from qfleet.runs.lease import Lease
from qfleet.runs.status import Status
from qfleet.runs.storage import Location
from qfleet.runs.trainer_id import TrainerId
from qfleet.settings.sources import Source, read_request
from qfleet.training import resume
from qfleet.training.courier import Courier
from qfleet.training.interrupts import Interrupts, sparing_children
from qfleet.training.publisher import Publisher
from qfleet.training.supervisor import Callback, Supervisor, Surroundings
from qfleet.user_code.lineage import Code, Lineage
from qfleet_core import config_text
from qfleet_core.archive import DamagedFileError
from qfleet_core.config import Config
from qfleet_core.config_text import Overrides
from qfleet_core.errors import BadInputError, DivergedError, TrainingError
from qfleet_core.saved_policy import SavedPolicy
from qfleet_core.seeds import keeping_globals


def train(
    config: Source,
    overrides: Overrides = (),
    *,
    out: Location | None = None,
    serial: bool = False,
    address: str | None = None,
    redis: str | None = None,
    from_run: Location | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Status:
    """Trains until a stop condition is met, and returns the final status.

    `config` is a preset's name, a YAML file, a Gymnasium id or a mapping. `overrides` are
    "key=value" strings, or a mapping with dotted keys. If `out` holds the same run, it is resumed,
    with its own settings for all that is not named here.
    Without `serial` or `address`, roles run on the Ray that the caller has initialised, or else on
    a private one. `callback` gets the status about once a second and after each evaluation, and
    stops the run by returning True.

    Raises BadInputError before any training, and then an existing run is as it was. Raises
    TrainingError if the run fails. SIGINT, SIGTERM and a scheduler's warnings are held back until
    the run is saved, and then delivered.
    """
    with keeping_globals(), Interrupts() as interrupts, ExitStack() as stack:
        # First, since the user's code may change the working folder.
        folder, other = RunFolder.for_output(out), None if from_run is None else RunFolder(from_run)
        with host.refusing(f"The run in {folder} cannot start"):
            request, saved = read_request(config, overrides), resume.saved_config(folder)
            preset = resume.preset_of(folder) if saved else request.preset or "none"
            lender = resume.lender(other) if other and not folder.has_checkpoint() else None
            settings = resume.settings_for(folder, request, saved, preset, lender)

            display = stack.enter_context(closing(Display())) if progress else None
            publisher = Publisher(display.say if display else None)
            publisher.watchers += [display.show] if display else []
            if saved and (finished := resume.already_finished(folder, settings)):
                publisher.say(
                    f"{folder} has already finished. To train on, raise or lift its stop.* keys."
                )
                return finished

            launcher = Launcher(stack, serial, address)
            host.require_basics(serial)
            plan = launcher.plan(settings).sealed()
            host.allow_processes(plan, serial)
            if saved:
                resume.require_same_spaces(folder, plan)
            borrowed = resume.borrowed_weights(lender, plan) if lender else None
            metrics_url = _serve_metrics(stack, settings, publisher)
            output = OutputLog(folder)
            lease = _take_run(stack, folder, settings, publisher, output, redis, saved is not None)
            checkpoints = Checkpoints(folder, lease.epoch, settings.checkpoint.keep, publisher.say)
            manifest = checkpoints.open()
            best = _checked_best(folder, plan, checkpoints, manifest)

            for notice in plan.notices:
                publisher.say(notice)
            counters = _announce_resume(publisher, manifest, saved, settings)
            lineage = _lineage(folder, plan, manifest, lender, publisher)
            if other and other.label != (lineage.parent and lineage.parent.run):
                publisher.say(f"--from {other} is not used, because the run has a checkpoint.")
            if saved and (kept := resume.kept_from_preset(request, settings)):
                more = f" and {len(kept) - 4} more" * (len(kept) > 4)
                publisher.say(f"The run keeps its own {', '.join(kept[:4])}{more}.")
            with suppress(BadInputError):  # time that a kill rolled back has still been paid for
                spent = max(counters.dollars, folder.status().dollars or 0.0)
                counters = counters.model_copy(update={"dollars": spent})
            status = _first_status(folder, plan, manifest, counters).model_copy(
                update={"preset": preset, "metrics_url": metrics_url, "epoch": lease.epoch}
            )

            def begin() -> None:
                """The first change to the run's own files."""
                lineage.write(folder)
                folder.write("config.yaml", config_text.dump(settings).encode())
                if best:
                    publisher.keep("best", best)
                publisher.show(status)

            # The launch can still be refused. A new run has nothing to lose, and shows at once.
            if not saved:
                begin()
            saver = stack.enter_context(closing(Saver(checkpoints, publisher.say)))
            interrupts.hold()
            try:
                with sparing_children():
                    origin = Origin(lease.epoch, manifest, borrowed)
                    fleet = launcher.fleet(plan, origin, saver, publisher, output)
            except BaseException as error:
                if not saved:
                    failed = {"state": "failed", "reason": str(error)}
                    publisher.show(status.model_copy(update=failed))
                raise
            stack.enter_context(closing(fleet))
            interrupts.hold()  # ray.init takes SIGTERM's handler for itself
            if saved:
                begin()

        around = Surroundings(lease, saver, publisher, interrupts, callback)
        try:
            status = Supervisor(plan, fleet, around, status, counters, best).run()
        except DivergedError:
            # Or the next resume would inherit the very change that ended this one.
            folder.write("config.yaml", config_text.dump(saved or settings).encode())
            raise
        for courier in publisher.couriers:
            courier.close()
        lease.check()
        if failure := publisher.couriers[0].failure:
            raise TrainingError(f"The policies and status could not be written: {failure}")
        if interrupts.received:  # it is about to be delivered, so no result line will follow
            publisher.say(
                f"Stopped at {status.env_steps:,} env steps: {status.reason}. To resume, run the "
                f"same command with --out {folder}"
            )
    return status


def _serve_metrics(stack: ExitStack, config: Config, publisher: Publisher) -> str | None:
    if config.metrics.port is None:
        return None
    server = stack.enter_context(closing(MetricsServer(config.metrics)))
    publisher.watchers.append(server.show)
    return server.url


def _take_run(
    stack: ExitStack,
    folder: RunFolder,
    config: Config,
    publisher: Publisher,
    output: OutputLog,
    redis_url: str | None,
    resuming: bool,
) -> Lease:
    """Takes the lease, and starts a courier for the folder and one for Redis."""
    redis_board = None
    if redis_url is not None:
        from qfleet.runs.boards.redis import RedisBoard

        redis_board = RedisBoard(redis_url, str(folder))
        try:
            redis_board.claim(str(folder), resuming)
        except OSError as error:
            if not resuming:  # a wrong URL, most likely; a restarted job must outlive an outage
                raise BadInputError(f"--redis cannot be used. {error}") from None
    with host.refusing(f"--out {folder} cannot be written"):
        lease = Lease(folder.storage, config.checkpoint.lease_seconds, publisher.say)
    folder.lease = stack.enter_context(closing(lease))
    stack.callback(output.close)  # after the fleet, whose environments may print as they close
    history = History(folder, lease.epoch)
    couriers = [Courier(FolderBoard(folder), lease, publisher.say, history, output)]
    couriers += [Courier(redis_board, lease, publisher.say)] if redis_board else []
    publisher.couriers = [stack.enter_context(closing(courier)) for courier in couriers]
    return lease


def _announce_resume(
    publisher: Publisher, manifest: Manifest | None, saved: Config | None, config: Config
) -> Progress:
    """Says what is being resumed, and gives the counters to go on from."""
    if manifest is None or saved is None:
        if saved:
            publisher.say("The run has no checkpoint yet, so it starts afresh.")
        return Progress()
    counters = manifest.progress
    publisher.say(f"Resuming at update {manifest.updates:,} and env step {counters.env_steps:,}.")
    for key, (old, new) in resume.changes(saved, config).items():
        publisher.say(f"{key} changes from {old} to {new}.")
    if config.actors.count != saved.actors.count:
        return counters.model_copy(update={"scaled_actors": None})
    return counters


def _lineage(
    folder: RunFolder,
    plan: Plan,
    manifest: Manifest | None,
    lender: resume.Lender | None,
    publisher: Publisher,
) -> Lineage:
    code = Code.in_use(plan.policy_info())
    if manifest:
        return Lineage.so_far(folder).resumed(code, manifest.progress.env_steps, publisher.say)
    return Lineage(parent=lender.parent if lender else None, code=(code,))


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
        resume.require_same_network(plan, model)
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
