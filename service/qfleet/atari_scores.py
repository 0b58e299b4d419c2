"""Human-normalised Atari scores.

The random and human scores of the 57 games are those tabulated by DeepMind's dqn_zoo. Its protocol
has no-op starts, a cap of 108,000 frames and no sticky actions.
"""

import csv
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from qfleet_actors import atari
from qfleet_actors.envs import find_env
from qfleet_core.config import EnvConfig
from qfleet_core.errors import BadInputError

CREDIT = "Random and human scores as tabulated by DeepMind's dqn_zoo."

# Each of AtariVectorEnv's options that changes a score: its value there, and how to say otherwise.
_REFERENCE_PROTOCOL = {
    "repeat_action_probability": (0, "no sticky actions"),
    "max_num_frames_per_episode": (108_000, "a cap of 108,000 frames"),
    "noop_max": (30, "up to 30 no-ops at the start"),
}
_ONE_LIFE_BY_DEFAULT = (":AtariWrapper", ":EpisodicLifeEnv")


@dataclass(frozen=True)
class Reference:
    random: float
    human: float
    caveat: str | None
    """How the reference's protocol differs from the one played, if it does."""

    def normalise(self, score: float) -> float:
        """0 is random play, and 1 is human."""
        return (score - self.random) / (self.human - self.random)


def game_settings(env: EnvConfig) -> dict[str, Any] | None:
    """ALE's options, or None if the id names no Atari game. A module in the id is not imported.

    Where the user preprocesses the game, the no-ops are not known.
    """
    name = env.id.removeprefix("ale_py:")
    if ":" in name:
        return None
    try:
        registration = find_env(name)
    except BadInputError:
        return None
    if not atari.is_atari(registration):
        return None
    defaults: dict[str, Any] = {key: value for key, (value, _) in _REFERENCE_PROTOCOL.items()}
    defaults |= {"noop_max": None} if atari.is_raw(registration, env) else {}
    return defaults | atari.settings(registration, env)


def is_native(env: EnvConfig) -> bool:
    """Whether it is an Atari game on ALE's vector environment."""
    registration = find_env(env.id)
    return atari.is_atari(registration) and atari.is_native(registration, env)


def ends_at_a_lost_life(env: EnvConfig) -> bool:
    """Whether one of the usual wrappers makes each life an episode."""
    return any(
        wrapper.kwargs.get("terminal_on_life_loss", wrapper.id.endswith(_ONE_LIFE_BY_DEFAULT))
        for wrapper in env.wrappers
    )


def reference(env: EnvConfig) -> Reference | None:
    """None for anything but whole games of the 57, in their default mode and difficulty."""
    settings = game_settings(env)
    if (
        settings is None
        or settings.get("mode")
        or settings.get("difficulty")
        or ends_at_a_lost_life(env)
    ):
        return None
    table = (files("qfleet") / "atari57_scores.csv").read_text(encoding="utf-8")
    for row in csv.DictReader(table.splitlines()):
        if row["game"] == settings["game"]:
            theirs = [text for key, (v, text) in _REFERENCE_PROTOCOL.items() if settings[key] != v]
            caveat = f"The reference protocol differs: it has {' and '.join(theirs)}."
            return Reference(float(row["random"]), float(row["human"]), caveat if theirs else None)
    return None
