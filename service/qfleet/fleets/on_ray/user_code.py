"""Carrying the user's environment, wrappers and network to workers that lack them."""

from dataclasses import dataclass

from qfleet.capacity.plan import Plan
from qfleet.user_code import import_path
from qfleet_actors.envs import process_setup
from qfleet_actors.process_setup import ProcessSetup


@dataclass(frozen=True)
class UserCode:
    """What a worker needs to make what the launching process made."""

    files: dict[str, bytes]
    setup: ProcessSetup

    @classmethod
    def of(cls, plan: Plan) -> "UserCode":
        return cls(plan.code.files, process_setup(plan.config.env, plan.config.network.kind))

    def install(self) -> None:
        self.setup.enter()
        import_path.use_stored(self.files)
        self.setup.define()
