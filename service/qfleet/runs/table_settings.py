"""What `qfleet solve` was asked for. A table's run stores this in place of a config."""

from pydantic import BaseModel

from qfleet_core.config_sections import EnvConfig

FILE = "table.json"


class TableSettings(BaseModel, frozen=True):
    method: str
    env: EnvConfig
    gamma: float
    seed: int
    episodes: int
    """0 for a planner."""
    bins: int | None
    temperature: tuple[float, float] | None
    """Its first and last value. Without one, exploration is ε-greedy."""

    @property
    def outcome(self) -> str:
        return f"played {self.episodes:,} episodes" if self.episodes else f"solved by {self.method}"
