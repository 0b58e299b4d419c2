"""Choosing where the roles run: in this process, on a private Ray, or on a cluster."""

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from qfleet.capacity import machine
from qfleet.capacity.footprint import OBJECT_STORE_BYTES
from qfleet.capacity.plan import Plan, check_env, plan_cluster, plan_local
from qfleet.fleets.on_ray import session
from qfleet.fleets.on_ray.sentry import Sentry
from qfleet.fleets.protocol import Audience, Fleet, Origin
from qfleet.fleets.saver import Saver
from qfleet.runs.env_output import OutputLog
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError

if TYPE_CHECKING:
    from qfleet.fleets.on_ray.ledger import Account
    from qfleet.fleets.on_ray.placement import Placement


class Launcher:
    """`plan` does every check, and joins a cluster if there is one. `fleet` starts the roles."""

    def __init__(self, stack: ExitStack, serial: bool, address: str | None) -> None:
        if serial and address:
            raise BadInputError("--serial runs without Ray, so it cannot take --address.")
        if address and session.caller_has_ray():
            raise BadInputError(
                "Ray is already connected here, and will be used. Drop the address."
            )
        self._stack, self._serial, self._address = stack, serial, address
        self._joins = not serial and (address is not None or session.caller_has_ray())
        self._sentry = stack.enter_context(closing(Sentry()))
        self._cluster: tuple[Placement, Account] | None = None

    def plan(self, config: Config) -> Plan:
        found = check_env(config, self._serial)
        if not self._joins:
            return plan_local(config, found, self._serial)
        self._stack.enter_context(session.joined_ray(self._address))
        self._stack.callback(self._sentry.expect_the_end)
        from qfleet.fleets.on_ray.capacity import within_limits
        from qfleet.fleets.on_ray.ledger import Account
        from qfleet.fleets.on_ray.nodes import live_nodes, total
        from qfleet.fleets.on_ray.placement import place

        nodes = live_nodes()
        placement = place(config, nodes)
        # Of all its memory, so that what else is running never decides the replay's size.
        memory = int(placement.home.resources.get("memory", 0))
        cores, has_gpu = int(total(nodes, "CPU")), placement.learner_gpu > 0
        plan = plan_cluster(config, found, memory, cores, has_gpu=has_gpu)
        if not placement.private:
            account = self._stack.enter_context(closing(Account()))
            if placement.autoscaled:
                placement = within_limits(placement, plan.config.actors.first_count, nodes, account)
            self._cluster = placement, account
        return plan

    def fleet(
        self, plan: Plan, origin: Origin, saver: Saver, audience: Audience, output: OutputLog
    ) -> Fleet:
        if self._serial:
            from qfleet.fleets.serial import SerialFleet

            return SerialFleet(plan, origin, saver.checkpoints, output)
        if not self._joins:
            store_bytes = min(OBJECT_STORE_BYTES, machine.free_memory_bytes() // 4)
            self._stack.callback(self._sentry.close)  # the boards have limits of their own
            self._stack.enter_context(session.private_ray(plan.cores, store_bytes))
            self._stack.callback(self._sentry.expect_the_end)
        # The saver calls Ray, and a call after shutdown would start a new one, with its defaults.
        self._stack.callback(saver.close)
        import ray

        from qfleet.fleets.on_ray.capacity import Capacity
        from qfleet.fleets.on_ray.fleet import RayFleet
        from qfleet.fleets.on_ray.nodes import live_nodes
        from qfleet.fleets.on_ray.placement import place

        nodes = live_nodes()
        self._sentry.watch(ray.get_runtime_context().gcs_address, nodes[0].raylet, audience.abandon)
        placement, account = self._cluster or (place(plan.config, nodes), None)
        capacity = Capacity(plan, placement, account, audience.say)
        return RayFleet(plan, origin, capacity, self._sentry, saver, audience.say, output)
