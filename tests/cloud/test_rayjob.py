"""deploy/rayjob.yaml, as far as it can be judged without Kubernetes."""

import re
import shlex

import pytest
import yaml
from pydantic import ValidationError
from ray_head import ROOT
from rayjob_shape import RayJob

from qfleet.settings.sources import load_config

TEXT = (ROOT / "deploy/rayjob.yaml").read_text()
UNITS = {"": 1, "m": 0.001, "Mi": 2**20, "Gi": 2**30}


@pytest.fixture
def spec():
    return RayJob.model_validate(yaml.safe_load(TEXT)).spec


def limit(name, parts):
    matches = (re.fullmatch(r"(\d+)(.*)", part.resources.limits[name]) for part in parts)
    return sum(int(match[1]) * UNITS[match[2]] for match in matches)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("maxReplicas", "maxReplica"),
        ('"2000000000"', "2000000000"),
        ("memory: 12Gi", "memory: 12GB"),
        (
            "  shutdownAfterJobFinishes",
            "  enableInTreeAutoscaling: true\n  shutdownAfterJobFinishes",
        ),
    ],
)
def test_a_misspelt_misplaced_or_mistyped_field_is_caught(right, wrong):
    with pytest.raises(ValidationError):
        RayJob.model_validate(yaml.safe_load(TEXT.replace(right, wrong)))


def test_it_trains_a_valid_config_with_the_images_ray_and_names_its_kuberay(spec):
    _, _, config, *words = shlex.split(spec.entrypoint)
    actors = load_config(config, [word for word in words if not word.startswith("--")]).actors
    (group,) = spec.ray_cluster_spec.worker_group_specs
    cpus = limit("cpu", group.template.spec.containers)
    assert actors.count * actors.threads <= cpus * group.max_replicas
    install = (ROOT / "deploy/install.sh").read_text()
    assert f"ray=={spec.ray_cluster_spec.ray_version} " in install
    assert re.search(r"KubeRay [\d.]+ or newer", TEXT)[0] in (ROOT / "docs/cloud.md").read_text()


def test_each_pod_leaves_an_8_core_node_a_core_and_a_fifth_of_its_memory(spec):
    cluster = spec.ray_cluster_spec
    head = [*cluster.head_group_spec.template.spec.containers, cluster.autoscaler_options]
    worker = cluster.worker_group_specs[0].template.spec.containers
    for pod, node_gib in ((head, 32), (worker, 16)):
        assert limit("cpu", pod) <= 7
        assert limit("memory", pod) <= 0.8 * node_gib * UNITS["Gi"]


def test_only_the_head_pulls_the_cuda_image_and_workers_seek_its_zone(spec):
    head = spec.ray_cluster_spec.head_group_spec.template
    worker = spec.ray_cluster_spec.worker_group_specs[0].template
    images = [pod.spec.containers[0].image for pod in (head, worker, spec.submitter_pod_template)]
    assert [image.rpartition("-")[2] for image in images] == ["cuda", "cpu", "cpu"]
    (wish,) = worker.spec.affinity.pod_affinity.preferred_during_scheduling_ignored_during_execution
    assert wish.pod_affinity_term.topology_key == "topology.kubernetes.io/zone"
    assert wish.pod_affinity_term.label_selector.match_labels == head.metadata.labels
