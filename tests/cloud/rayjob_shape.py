"""The fields of KubeRay's RayJob that deploy/rayjob.yaml uses, and no others.

Kubernetes refuses or drops a field that it does not know, so look a new one up in KubeRay's API
reference before adding it here.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field
from pydantic.alias_generators import to_camel

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
Count = Annotated[int, Field(ge=0)]
Quantity = Annotated[str, Field(pattern=r"^\d+(m|Mi|Gi)?$")]
Amounts = dict[Literal["cpu", "memory", "nvidia.com/gpu"], Quantity]


class Part(BaseModel, strict=True, extra="forbid", alias_generator=to_camel):
    pass


class Resources(Part):
    limits: Amounts
    requests: Amounts = {}


class Port(Part):
    name: Name
    container_port: Count


class Container(Part):
    name: Name
    image: str
    ports: list[Port] = []
    resources: Resources


class Toleration(Part):
    key: str
    operator: Literal["Exists"]
    effect: Literal["NoSchedule"]


class Selector(Part):
    match_labels: dict[str, str]


class Term(Part):
    topology_key: str
    label_selector: Selector


class Preference(Part):
    weight: Annotated[int, Field(ge=1, le=100)]
    pod_affinity_term: Term


class PodAffinity(Part):
    preferred_during_scheduling_ignored_during_execution: list[Preference]


class Affinity(Part):
    pod_affinity: PodAffinity


class Security(Part):
    run_as_non_root: bool


class PodSpec(Part):
    service_account_name: Name | None = None
    restart_policy: Literal["Never"]
    security_context: Security
    tolerations: list[Toleration] = []
    affinity: Affinity | None = None
    containers: list[Container]


class Metadata(Part):
    name: Name | None = None
    labels: dict[str, str] = {}


class Pod(Part):
    metadata: Metadata | None = None
    spec: PodSpec


class Head(Part):
    service_type: Literal["ClusterIP"]
    ray_start_params: dict[str, str]
    template: Pod


class Workers(Part):
    group_name: Name
    replicas: Count
    min_replicas: Count
    max_replicas: Count
    ray_start_params: dict[str, str]
    template: Pod


class Auth(Part):
    mode: Literal["token"]


class Autoscaler(Part):
    version: Literal["v2"]
    idle_timeout_seconds: Count
    resources: Resources


class Cluster(Part):
    ray_version: str
    auth_options: Auth
    enable_in_tree_autoscaling: bool
    autoscaler_options: Autoscaler
    head_group_spec: Head
    worker_group_specs: list[Workers]


class Spec(Part):
    entrypoint: str
    runtime_env_yaml: str = Field(alias="runtimeEnvYAML")
    backoff_limit: Count
    shutdown_after_job_finishes: bool
    ttl_seconds_after_finished: Count
    submitter_pod_template: Pod
    ray_cluster_spec: Cluster


class RayJob(Part):
    api_version: Literal["ray.io/v1"]
    kind: Literal["RayJob"]
    metadata: Metadata
    spec: Spec
