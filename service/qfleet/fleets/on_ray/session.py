"""Starting a private Ray on this machine, or joining one that exists."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from qfleet.fleets.on_ray.janitor import janitor
from qfleet_core.errors import BadInputError
from qfleet_core.patching import environment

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


def _short_temp_folder() -> AbstractContextManager[str | None]:
    """None for Ray's usual place, unless the paths of its sockets would be too long there."""
    usual = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or ""
    if len(os.fsencode(usual)) <= _LONGEST_TEMP_BYTES:
        return nullcontext()
    return tempfile.TemporaryDirectory(prefix="qfleet-", dir="/tmp", ignore_cleanup_errors=True)


@contextmanager
def private_ray(cores: int, object_store_bytes: int) -> Iterator[None]:
    """A Ray that listens on loopback only, contacts nothing, and ends with the block."""
    with environment(LOCAL_SWITCHES | _QUIET):
        import ray

        from qfleet.ray_internals import init, isolated

        for name in _RUNTIME_ENV_VARIABLES:
            os.environ.pop(name, None)
        with (
            _short_temp_folder() as temp_folder,
            janitor(str(Path(ray.__file__).parent)),
            isolated(temp_folder) as options,
        ):
            try:
                options |= {"num_cpus": cores, "object_store_memory": object_store_bytes}
                init(address="local", include_dashboard=False, resources={PRIVATE: 1}, **options)
                yield
            finally:
                ray.shutdown(wait_for_processes=True)


@contextmanager
def joined_ray(address: str | None) -> Iterator[None]:
    """The cluster at `address`, or with None the session that the caller has already opened."""
    import ray

    from qfleet.ray_internals import init

    if address is None:
        yield
        return
    try:
        init(address=address)
    except (ConnectionError, ValueError) as error:
        raise BadInputError(f"--address {address} is not a running Ray cluster: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
