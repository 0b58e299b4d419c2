"""What qfleet assumes of Ray's private parts, checked against the installed Ray. None starts it."""

import inspect
import re
from pathlib import Path

import pytest
import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import node, ray_constants, services, state, utils, worker
from ray.core.generated import autoscaler_pb2
from ray.job_submission import JobSubmissionClient

import qfleet
from qfleet import ray_internals
from qfleet_core.patching import replaced

SERVICE = Path(qfleet.__file__).parent


@pytest.mark.parametrize(
    ("code", "phrase"),
    [
        (node.Node.start_api_server, "ray._private.services.start_api_server("),
        (node.Node.start_head_processes, "self.start_monitor()"),
        (node.Node.start_ray_processes, "self.start_log_monitor()"),
        (node.Node.start_ray_processes, "self.start_raylet("),
        (node.Node.kill_all_processes, "allow_graceful"),
        (services, "ray_constants.ENABLE_RAY_CLUSTER"),
        (services.start_raylet, " start_ray_process("),
        (worker, "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
        (worker, "ray._private.node.Node("),
        (worker, "ray._private.utils.get_entrypoint_name()"),
        (worker, '"_temp_dir"'),
        (worker, '"_system_config"'),
        (JobSubmissionClient.list_jobs, "self._do_request("),
    ],
)
def test_ray_still_goes_through_what_is_replaced(code, phrase):
    assert phrase in inspect.getsource(code)


def test_the_raylet_still_has_the_flags_that_keep_its_agents_away():
    program = Path(services.RAYLET_EXECUTABLE).read_bytes()
    names = (flag.lstrip("-").replace("-", "_") for flag in ray_internals._NO_AGENTS)
    assert [name for name in names if f"{name}\0".encode() not in program] == []


def test_the_names_that_are_read_still_exist():
    methods = ray.remote(type("Empty", (), {})).__ray_metadata__.method_meta.methods
    assert {ray_internals.PING, ray_internals.RUN_THERE} <= methods.keys()
    assert ray_internals.HEAD == HEAD_NODE_RESOURCE_NAME
    assert not inspect.signature(state.available_resources_per_node).parameters
    reply = autoscaler_pb2.GetClusterStatusReply()
    assert not reply.autoscaling_state.infeasible_cluster_resource_constraints
    assert ray_internals.preferring("a" * 56, or_elsewhere=True)._spill_on_unavailable
    assert ray.ObjectRef(name := bytes(range(28))).binary() == name


def test_ray_is_as_it_was_after_a_local_run():
    def parts():
        switch = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
        return node.Node, services.start_api_server, utils.get_entrypoint_name, switch

    before = parts()
    with ray_internals.isolated(None):
        assert services.start_api_server("any", arguments=0) == (None, None)
        assert node.Node is ray_internals.LeanNode
    assert parts() == before


def test_a_patch_whose_target_has_gone_is_an_error():
    with pytest.raises(AttributeError), replaced(services, start_something_else=None):
        pass


def test_no_other_module_uses_them():
    private = re.compile(r"ray\.(\w+\.)*_|ray\.(core|experimental)|__ray_|__internal|[ (]_\w+=")
    users = [
        path.name
        for path in SERVICE.rglob("*.py")
        if "import ray" in (text := path.read_text()) or "from ray" in text
        if private.search(text.replace("ray.__file__", "").replace("on_ray", ""))
    ]
    assert users == ["ray_internals.py"]
