"""`qfleet.train`: check, launch, supervise, clean up."""

import os
import time
from contextlib import ExitStack, closing

from qfleet import config_text, machine, preflight
from qfleet.config_source import Source, load_config
from qfleet.config_text import Overrides
from qfleet.display import Progress
from qfleet.fleet import Fleet
from qfleet.interrupts import Interrupts
from qfleet.metrics import MetricsServer
from qfleet.run_folder import RunFolder
from qfleet.status import Status
from qfleet.supervisor import Supervisor


def train(
    config: Source,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    serial: bool = False,
    progress: bool = True,
) -> Status:
    """Trains until a stop condition is met, and returns the final status."""
    plan = preflight.plan_local(load_config(config, overrides), serial)
    folder = RunFolder(out or time.strftime("runs/%Y%m%d-%H%M%S"))
    folder.require_empty()
    with Interrupts() as interrupts, ExitStack() as stack:
        watchers, url = [], None
        if plan.config.metrics.port is not None:
            server = stack.enter_context(closing(MetricsServer(plan.config.metrics)))
            watchers.append(server.show)
            url = server.url
        if progress:
            watchers.append(stack.enter_context(closing(Progress())).show)
        folder.write("config.yaml", config_text.dump(plan.config).encode())
        status = Status(
            run=str(folder),
            env_id=plan.config.env.id,
            metrics_url=url,
            replay_budget_bytes=plan.replay_budget_bytes,
        )
        supervisor = Supervisor(plan, folder, status, watchers, interrupts)
        fleet: Fleet
        if serial:
            from qfleet.serial import SerialFleet

            fleet = SerialFleet(plan)
        else:
            from qfleet.on_ray.session import private_ray

            stack.enter_context(private_ray(machine.cores(), 500_000_000))
            interrupts.listen()
            import ray

            from qfleet.on_ray.fleet import RayFleet
            from qfleet.on_ray.placement import place

            fleet = RayFleet(plan, place(plan.config, ray.cluster_resources(), private=True))
        supervisor.run(stack.enter_context(closing(fleet)))
    return supervisor.status
