"""A head node with only what a private Ray needs: its control store, its raylet and workers.

Ray's own also starts four Python processes, for an autoscaler, forwarded logs, metrics and runtime
environments, and waits for them at both ends. That takes seconds.
"""

import time
from typing import Any
from unittest import mock

from ray._private import services
from ray._private.node import Node

_IDLE_AGENT = '/bin/sh -c "read line"'
"""The raylet must have agents, and dies with them. This one lasts until its pipe from it closes."""
_NO_AGENTS = {
    "--dashboard_agent_command": _IDLE_AGENT,
    "--runtime_env_agent_command": _IDLE_AGENT,
    # The raylet waits for an agent to report each port that is left at 0.
    "--metrics-agent-port": "-1",
    "--metrics_export_port": "-1",
    "--dashboard_agent_listen_port": "-1",
    "--runtime_env_agent_port": "-1",
}
_REGISTER_SECONDS = 5.0


class LeanNode(Node):
    def start_monitor(self) -> None:
        pass

    def start_log_monitor(self) -> None:
        pass

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        start = services.start_ray_process

        def start_alone(command: list[str], *arguments: Any, **options: Any) -> Any:
            flags = [f"{flag}={value}" for flag, value in _NO_AGENTS.items()]
            return start([*command, *flags], *arguments, **options)  # a flag's last value counts

        with mock.patch.object(services, "start_ray_process", start_alone):
            super().start_raylet(*arguments, **options)
        # Ray waits for this too, and reports a failure, but looks only once a second.
        deadline = time.monotonic() + _REGISTER_SECONDS
        while not self.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.01)

    def kill_all_processes(
        self, check_alive: bool = True, allow_graceful: bool = False, wait: bool = False
    ) -> None:
        """They hold nothing that is worth waiting for, and the janitor ends the workers."""
        super().kill_all_processes(check_alive, allow_graceful=False, wait=wait)
