"""Choosing where the roles run: in this process, on a private Ray, or on a cluster."""

from collections.abc import Callable
from contextlib import ExitStack

from qfleet import machine, preflight
from qfleet.env_output import OutputLog
from qfleet.fleet import Fleet, Origin
from qfleet.on_ray import session
from qfleet.preflight import Plan
from qfleet.saver import Saver
from qfleet_core.config import Config
from qfleet_core.errors import BadInputError

_OBJECT_STORE_BYTES = 1_000_000_000
"""Room for weights, draws and checkpoint files in transit. Only what is used is ever touched."""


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

    def plan(self, config: Config) -> Plan:
        found = preflight.check_env(config, self._serial)
        if not self._joins:
            return preflight.plan_local(config, found, self._serial)
        self._stack.enter_context(session.joined_ray(self._address))
        from qfleet.on_ray.placement import live_nodes, place, total

        nodes = live_nodes()
        memory = int(place(config, nodes).home.resources.get("memory", 0))
        return preflight.plan_cluster(config, found, memory, int(total(nodes, "CPU")))

    def fleet(
        self,
        plan: Plan,
        origin: Origin,
        saver: Saver,
        say: Callable[[str], None],
        output: OutputLog,
    ) -> Fleet:
        if self._serial:
            from qfleet.serial import SerialFleet

            return SerialFleet(plan, origin, saver.checkpoints, output)
        if not self._joins:
            store_bytes = min(_OBJECT_STORE_BYTES, machine.free_memory_bytes() // 4)
            self._stack.enter_context(session.private_ray(plan.cores, store_bytes))
        # The saver calls Ray, and a call after shutdown would start a new one, with its defaults.
        self._stack.callback(saver.close)
        from qfleet.on_ray.fleet import RayFleet
        from qfleet.on_ray.placement import live_nodes, place

        return RayFleet(plan, origin, place(plan.config, live_nodes()), saver, say, output)
