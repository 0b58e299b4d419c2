"""Starting a private Ray on this machine, or joining one that exists."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from qfleet.fleets.on_ray.janitor import janitor
from qfleet_core.errors import BadInputError

LOCAL_SWITCHES = {
    # Despite its name, this keeps every listener on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Under `uv run`, Ray would upload the working folder and rebuild the environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray's own metrics exporter would reach its loopback agent by way of HTTPS_PROXY.
    "no_grpc_proxy": "127.0.0.1",
}
_QUIET = {
    # Whatever an environment prints goes to Ray's log files, which must not fill the disk.
    "RAY_ROTATION_MAX_BYTES": str(8 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}
_RUNTIME_ENV_VARIABLES = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK")
"""By these a surrounding cluster would ask for a runtime environment, which needs Ray's agent."""
_LONGEST_TEMP_BYTES = 36
"""A socket's path has at most 107 bytes, and Ray adds up to 70 for its session and the name."""

PRIVATE = "qfleet_private"
"""A resource that marks a Ray as qfleet's own, on which roles need not reserve cores."""


def caller_has_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _init(**options: Any) -> None:
    import ray

    # Ray stores the command line with the job, and ours may hold the Redis password.
    with mock.patch("ray._private.utils.get_entrypoint_name", return_value="qfleet train"):
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def _short_temp_folder() -> AbstractContextManager[str | None]:
    """None for Ray's usual place, unless the paths of its sockets would be too long there."""
    usual = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or ""
    if len(os.fsencode(usual)) <= _LONGEST_TEMP_BYTES:
        return nullcontext()
    return tempfile.TemporaryDirectory(prefix="qfleet-", dir="/tmp", ignore_cleanup_errors=True)


@contextmanager
def private_ray(cores: int, object_store_bytes: int) -> Iterator[None]:
    """A Ray that listens on loopback only, contacts nothing, and ends with the block."""
    with mock.patch.dict(os.environ, LOCAL_SWITCHES | _QUIET):
        import ray
        from ray._private import node, ray_constants, services

        from qfleet.fleets.on_ray.lean_node import LeanNode

        for name in _RUNTIME_ENV_VARIABLES:
            os.environ.pop(name, None)
        with (
            _short_temp_folder() as temp_folder,
            janitor(str(Path(ray.__file__).parent)),
            # Ray read these switches when it was first imported, which may have been earlier.
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            # The API server asks cloud metadata addresses where it is, and has no switch for that.
            mock.patch.object(services, "start_api_server", return_value=(None, None)),
            mock.patch.object(node, "Node", LeanNode),
        ):
            try:
                _init(
                    address="local",
                    num_cpus=cores,
                    object_store_memory=object_store_bytes,
                    include_dashboard=False,
                    resources={PRIVATE: 1},
                    _temp_dir=temp_folder,
                    _system_config={"enable_metrics_collection": False},
                )
                yield
            finally:
                ray.shutdown(wait_for_processes=True)


@contextmanager
def joined_ray(address: str | None) -> Iterator[None]:
    """The cluster at `address`, or with None the session that the caller has already opened."""
    import ray

    if address is None:
        yield
        return
    try:
        _init(address=address)
    except (ConnectionError, ValueError) as error:
        raise BadInputError(f"--address {address} is not a running Ray cluster: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
