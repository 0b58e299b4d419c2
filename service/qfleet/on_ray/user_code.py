"""Carrying the user's environment, wrappers and network to workers that lack them."""

import sys
from dataclasses import dataclass

import gymnasium as gym
from ray import cloudpickle

from qfleet import bundle, import_path
from qfleet.preflight import Plan
from qfleet_actors.envs import find_env


@dataclass(frozen=True)
class UserCode:
    """What a worker needs to make what the launching process made."""

    files: dict[str, bytes]
    import_paths: list[str]
    from_script: bytes
    """What a script or notebook defined or registered. Unpickled once its imports can be met."""

    @classmethod
    def of(cls, plan: Plan) -> "UserCode":
        env_id, main = plan.config.env.id, vars(sys.modules["__main__"])
        paths = (path.partition(":") for path in bundle.named_code(plan.policy_info()))
        defined = {n: main[n] for module, _, n in paths if module == "__main__" and n in main}
        unnamed = env_id.rpartition(":")[0] in ("", "__main__")
        registration = find_env(env_id) if unnamed else None
        return cls(plan.code.files, list(sys.path), cloudpickle.dumps((defined, registration)))

    def install(self) -> None:
        sys.path += [path for path in self.import_paths if path not in sys.path]
        import_path.use_stored(self.files)
        defined, registration = cloudpickle.loads(self.from_script)
        vars(sys.modules["__main__"]).update(defined)
        if registration:
            gym.registry[registration.id] = registration
