"""Every use of Ray's private parts, each with its reason. They are why Ray's version is pinned.

tests/fleets/test_ray_internals.py fails when Ray changes one.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import node, ray_constants, services, state, utils
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet_core.patching import replaced

HEAD = "node:__internal_head__"
"""A resource that only the head has."""
RUN_THERE, PING = "__ray_call__", "__ray_ready__"
"""Every actor has these methods. The first calls a function in the actor's process."""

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
_SETTINGS = {
    "enable_metrics_collection": False,
    # Packets and draws travel in their calls. Above 100 kB they would take the object store, which
    # costs several times the CPU.
    "max_direct_call_object_size": 4_000_000,
}


def init(**options: Any) -> None:
    # Ray stores the command line with the job, and ours may hold the Redis password.
    with replaced(utils, get_entrypoint_name=lambda: "qfleet train"):
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


@contextmanager
def isolated(temp_folder: str | None) -> Iterator[dict[str, Any]]:
    """In this block, `init` with the given options starts a lean Ray that contacts nothing."""
    with (
        # Ray read these switches when it was first imported, which may have been earlier.
        replaced(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        # The API server asks cloud metadata addresses where it is, and has no switch for that.
        replaced(services, start_api_server=lambda *_, **__: (None, None)),
        replaced(node, Node=LeanNode),
    ):
        yield {"_temp_dir": temp_folder, "_system_config": dict(_SETTINGS)}


class LeanNode(node.Node):
    """A head with only its control store, its raylet and workers.

    Ray's own also starts four Python processes, for an autoscaler, forwarded logs, metrics and
    runtime environments, and waits for them at both ends. That takes seconds.
    """

    def start_monitor(self) -> None:
        pass

    start_log_monitor = start_monitor

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        start = services.start_ray_process

        def start_alone(command: list[str], *arguments: Any, **options: Any) -> Any:
            flags = [f"{flag}={value}" for flag, value in _NO_AGENTS.items()]
            return start([*command, *flags], *arguments, **options)  # a flag's last value counts

        with replaced(services, start_ray_process=start_alone):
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


class Lender:
    """Hands object references to other processes without leaking them.

    Ray keeps an object's entry, and a small object's data, in its owner for ever when a borrower is
    the last to let go of it. Making one more reference later, and dropping it, frees the entry. If
    the object is still borrowed then, that does nothing.
    """

    def __init__(self, returned_within: int) -> None:
        self._ids: deque[bytes] = deque()
        self._returned_within = returned_within

    def lend(self, reference: Any) -> Any:
        self._ids.append(reference.binary())
        if len(self._ids) > self._returned_within:
            ray.ObjectRef(self._ids.popleft())
        return reference


def free_resources() -> dict[str, dict[str, float]]:
    """By node. Ray's public call gives only the cluster's sum."""
    return dict(state.available_resources_per_node())


def cluster_status() -> Any:
    """What `ray status` reads. Ray's parser for it drops the infeasible requests."""
    reply = internal_kv_get_gcs_client().get_cluster_status()
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]


def preferring(node_id: str, or_elsewhere: bool) -> NodeAffinitySchedulingStrategy:
    """Soft affinity alone waits for room on a node that is alive and full."""
    return NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=or_elsewhere)


def job_client(address: str, seconds_for: Callable[[int], float]) -> Any:
    """Ray's own waits for ever for an answer. `seconds_for` takes the bytes that are sent."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            seconds = seconds_for(len(options.get("data") or b""))
            return super()._do_request(method, endpoint, **{"timeout": seconds, **options})

    return Client(address)
