"""Asking Ray's autoscaler for machines, and reading its verdict."""

import time
from typing import NamedTuple

from ray.autoscaler.sdk import request_resources

from qfleet.ray_internals import cluster_status

_VERDICT_SECONDS = 15.0
"""The autoscaler looks at the requests every five seconds."""


class Bundle(NamedTuple):
    """What one process reserves, and the labels that its node must match."""

    resources: dict[str, float]
    selector: dict[str, str]


def present() -> bool:
    """An autoscaler can add machines. Only then do nodes have a type."""
    nodes = cluster_status().cluster_resource_state.node_states
    return any(node.ray_node_type_name for node in nodes)


def request(bundles: list[Bundle]) -> None:
    """Stays in force until it is replaced."""
    request_resources(
        bundles=[bundle.resources for bundle in bundles],
        bundle_label_selectors=[bundle.selector for bundle in bundles],
    )


def refuses() -> bool:
    """The request that the autoscaler last looked at is beyond its limits."""
    return bool(cluster_status().autoscaling_state.infeasible_cluster_resource_constraints)


def would_refuse() -> bool:
    """Waits for the verdict on the request as it now stands. Silence is no refusal."""
    asked = cluster_status().cluster_resource_state.cluster_resource_state_version
    deadline = time.monotonic() + _VERDICT_SECONDS
    while cluster_status().autoscaling_state.last_seen_cluster_resource_state_version <= asked:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return refuses()
