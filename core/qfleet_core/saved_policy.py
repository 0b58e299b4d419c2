"""A policy as it is stored: weights, and all that is needed to use them."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from qfleet_core import archive
from qfleet_core.config import EnvConfig, EvalConfig, NetworkConfig
from qfleet_core.records import Weights
from qfleet_core.spec import Spec


class TableInfo(BaseModel, frozen=True):
    """Stands in for a network's settings when the policy is a table."""

    kind: Literal["table"] = "table"
    bins: int | None
    """Bins in each dimension of a Box observation, or None for a Discrete one."""


class PolicyInfo(BaseModel, frozen=True):
    env: EnvConfig
    spec: Spec
    network: NetworkConfig | TableInfo
    eval: EvalConfig
    env_steps: int
    score: float | None = None
    """The mean of the training-time evaluation of exactly these weights, if there was one."""


@dataclass(frozen=True)
class SavedPolicy:
    info: PolicyInfo
    weights: Weights

    def to_bytes(self) -> bytes:
        description = {"updates": self.weights.version, **self.info.model_dump(mode="json")}
        return archive.pack(description, self.weights.tensors())

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "SavedPolicy":
        description, tensors = archive.unpack(data, name)
        weights = Weights.from_tensors(description.pop("updates"), tensors)
        return cls(PolicyInfo.model_validate(description), weights)
