"""Choosing where the roles run: in this process, on a private Ray, or on a cluster."""

from contextlib import ExitStack, closing
from typing import Any

from qfleet.capacity import machine
from qfleet.capacity.footprint import OBJECT_STORE_BYTES
from qfleet.capacity.plan import Plan, check_env, plan_cluster, plan_local
from qfleet.fleets.on_ray import session
from qfleet.fleets.on_ray.sentry import Sentry
from qfleet.fleets.origin import Origin
from qfleet.fleets.protocol import Fleet
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError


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
        self._cluster: tuple[Any, Any] | None = None
        """The placement and the account, on a cluster that other runs may share."""

    def plan(self, config: Config) -> Plan:
        found = check_env(config, self._serial)
        if not self._joins:
            return plan_local(config, found, self._serial)
        self._stack.enter_context(session.joined_ray(self._address))
        self._stack.callback(self._sentry.expect_the_end)
        from qfleet.fleets.on_ray import capacity, ledger, nodes, placement

        live = nodes.live_nodes()
        where = placement.place(config, live)
        # Of all its memory, so that what else is running never decides the replay's size.
        memory = int(where.home.resources.get("memory", 0))
        cores, has_gpu = int(nodes.total(live, "CPU")), where.learner_gpu > 0
        plan = plan_cluster(config, found, memory, cores, has_gpu=has_gpu)
        if not where.private:
            account = self._stack.enter_context(closing(ledger.Account()))
            if where.autoscaled:
                where = capacity.within_limits(where, plan.config.actors.first_count, live, account)
            self._cluster = where, account
        return plan

    def fleet(self, plan: Plan, origin: Origin) -> Fleet:
        if self._serial:
            from qfleet.fleets.serial import SerialFleet

            return SerialFleet(plan, origin)
        if not self._joins:
            store_bytes = min(OBJECT_STORE_BYTES, machine.free_memory_bytes() // 4)
            self._stack.callback(self._sentry.close)  # the boards have limits of their own
            self._stack.enter_context(session.private_ray(plan.cores, store_bytes))
            self._stack.callback(self._sentry.expect_the_end)
        # The saver calls Ray, and a call after shutdown would start a new one, with its defaults.
        self._stack.callback(origin.saver.close)
        import ray

        from qfleet.fleets.on_ray import capacity, fleet, nodes, placement

        live = nodes.live_nodes()
        self._sentry.watch(ray.get_runtime_context().gcs_address, live[0].raylet, origin.abandon)
        where, account = self._cluster or (placement.place(plan.config, live), None)
        room = capacity.Capacity(plan, where, account, origin.say)
        return fleet.RayFleet(plan, origin, room, self._sentry)
