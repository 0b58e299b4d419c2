"""A policy as it is stored: weights, and all that is needed to use them."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ValidationError

from qfleet_core import archive
from qfleet_core.config_sections import EnvConfig, EvalConfig, NetworkConfig
from qfleet_core.migrations import upgraded
from qfleet_core.records import Weights
from qfleet_core.spec import Spec


class TableInfo(BaseModel, frozen=True):
    """Stands in for a network's settings when the policy is a table."""

    kind: Literal["table"] = "table"
    bins: int | None
    """Bins in each dimension of a Box observation, or None for a Discrete one."""


class Provenance(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """The user's own code, and who vouches for it."""

    files: dict[str, bytes] = {}
    """Local modules and their data, by relative path."""
    arguments: tuple[str, ...] = ()
    """Those of the script that trained, if its environment read them from the command line."""
    signature: str | None = None
    """Covers the files and every setting that names or feeds code, under the author's key."""


class PolicyInfo(BaseModel, frozen=True):
    env: EnvConfig
    spec: Spec
    network: NetworkConfig | TableInfo
    eval: EvalConfig
    env_steps: int
    score: float | None = None
    """The mean of the training-time evaluation of exactly these weights, if there was one."""
    code: Provenance = Provenance()
    envs_at_once: int = 32
    """The most instances that evaluation holds, unless it is asked for more."""

    @property
    def eval_env(self) -> EnvConfig:
        """The environment that evaluation plays."""
        return self.env.with_kwargs(self.eval.env_kwargs).suiting(self.spec.habits)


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
        try:
            weights = Weights.from_tensors(description.pop("updates"), tensors)
            return cls(PolicyInfo.model_validate(upgraded(description)), weights)
        except (KeyError, ValidationError) as error:
            raise archive.DamagedFileError(f"{name} is not a qfleet policy: {error}") from None
