"""`qfleet.train`: from what the user names to a checked plan, which a trainer then runs."""

from qfleet.capacity import host
from qfleet.fleets.launch import Launcher
from qfleet.runs.folder import RunFolder
from qfleet.runs.status import Status
from qfleet.runs.storage import Location
from qfleet.settings.sources import Source, read_request
from qfleet.training import resume
from qfleet.training.supervisor import Callback
from qfleet.training.trainer import Job, Trainer
from qfleet_core.config_text import Overrides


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
    # First, since the user's code may change the working folder.
    folder, other = RunFolder.for_output(out), None if from_run is None else RunFolder(from_run)
    with Trainer(folder, progress) as trainer:
        with trainer.refusing():
            request = read_request(config, overrides)
            saved = folder.config() if resume.holds_work(folder, table=False) else None
            last = resume.last_status(folder) if saved else None
            preset = (last.preset if last else None) if saved else request.preset or "none"
            lender = resume.lender(other) if other and not folder.has_checkpoint() else None
            settings = resume.settings_for(folder, request, saved, preset, lender)
            if last and resume.already_finished(last, settings):
                trainer.say(
                    f"{folder} has already finished. To train on, raise or lift its stop.* keys."
                )
                return last

            launcher = Launcher(trainer, serial, address)
            host.require_basics(serial)
            plan = launcher.plan(settings).sealed()
            host.allow_processes(plan, serial)
            if lender:
                resume.require_borrowable(lender, plan)
            notices = resume.overruled(folder, request, settings, other) if saved else []
        job = Job(plan, launcher.fleet, settings, saved, lender, preset, notices)
        return trainer.run(job, redis, callback)
