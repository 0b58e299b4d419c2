"""Human-normalised Atari scores.

The random and human scores of the 57 games are those tabulated by DeepMind's dqn_zoo. Its protocol
has no-op starts, a cap of 108,000 frames and no sticky actions.
"""

import csv
import math
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from qfleet_actors import atari
from qfleet_actors.envs import find_env
from qfleet_core.config_sections import EnvConfig, WrapperConfig
from qfleet_core.errors import BadInputError

CREDIT = "Random and human scores as tabulated by DeepMind's dqn_zoo."

_STANDARD_FRAMES = 108_000
_ALE_DEFAULTS = {
    "repeat_action_probability": 0,
    "max_num_frames_per_episode": _STANDARD_FRAMES,
    "noop_max": 30,
    "full_action_space": False,
}
_ONE_LIFE_BY_DEFAULT = (":AtariWrapper", ":EpisodicLifeEnv")
# Stable-Baselines3's wrappers, which its ancestors and their many copies name alike.
_USUAL_WRAPPERS = {
    *("AtariWrapper", "ClipRewardEnv", "EpisodicLifeEnv", "FireResetEnv", "MaxAndSkipEnv"),
    *("NoopResetEnv", "StickyActionEnv", "WarpFrame"),
}
_REWARD_WRAPPERS = {
    *("ClipReward", "NormalizeReward", "TransformReward", "AtariWrapper", "ClipRewardEnv")
}
# Each wrapper that repeats an action: the kwarg that says how often, and its default.
_REPEATS = {
    "AtariPreprocessing": ("frame_skip", 4),
    "AtariWrapper": ("frame_skip", 4),
    "MaxAndSkipEnv": ("skip", 4),
    "MaxAndSkipObservation": ("skip", 4),
    "RepeatAction": ("num_repeats", 1),
}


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
    unknown = {"noop_max": None} if atari.is_raw(registration, env) else {}
    return _ALE_DEFAULTS | unknown | atari.settings(registration, env)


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


def reference(
    env: EnvConfig, max_episode_steps: int | None = None, *, capped: bool = True
) -> Reference | None:
    """None for anything but one of the 57 games, played so that there is no `objection`."""
    settings = game_settings(env)
    row = _table().get(settings["game"]) if settings else None
    if not (settings and row) or objection(env, max_episode_steps, capped=capped):
        return None
    step_frames, most_frames = _frames(env, settings, max_episode_steps)
    sticky = settings["repeat_action_probability"] or any(
        _name(each).startswith("StickyAction") or each.kwargs.get("action_repeat_probability")
        for each in env.wrappers
    )
    differs = {
        "no sticky actions": sticky,
        "a cap of 108,000 frames": most_frames != _STANDARD_FRAMES,
        "up to 30 no-ops at the start": settings["noop_max"] != 30,
        "four frames a step": step_frames != 4,
        "each game's own actions only": settings["full_action_space"],
    }
    theirs = [text for text, found in differs.items() if found]
    caveat = f"The reference protocol differs: it has {' and '.join(theirs)}." if theirs else None
    return Reference(float(row["random"]), float(row["human"]), caveat)


def objection(
    env: EnvConfig, max_episode_steps: int | None = None, *, capped: bool = True
) -> str | None:
    """Why scores of one of the 57 games are not on the reference's scale, if they are not.

    `capped` is False where it is known that no limit cut a game off.
    """
    if not ((settings := game_settings(env)) and settings["game"] in _table()):
        return None
    if settings.get("mode") or settings.get("difficulty"):
        return "the game has another mode or difficulty"
    if ends_at_a_lost_life(env):
        return "episodes end at a lost life"
    for wrapper in env.wrappers:
        if not (wrapper.id.startswith("gymnasium.wrappers") or _name(wrapper) in _USUAL_WRAPPERS):
            return f"{wrapper.id} may end games early"
        if env.scores == "wrapped" and _name(wrapper) in _REWARD_WRAPPERS:
            return f"scores are those that leave {wrapper.id}"
    _, most_frames = _frames(env, settings, max_episode_steps)
    if capped and most_frames < _STANDARD_FRAMES:
        return f"games are cut off after {most_frames:,.0f} frames, short of the standard 108,000"
    return None


def _frames(
    env: EnvConfig, settings: dict[str, Any], max_episode_steps: int | None
) -> tuple[int, float]:
    """The frames in a step, and in the longest game that every limit allows."""

    def limit(count: Any, frames_each: int) -> float:
        return count * frames_each if isinstance(count, int | float) and count > 0 else math.inf

    skip = settings["frameskip"]
    step: int = skip if isinstance(skip, int) else min(skip)  # or a range, from which ALE draws
    limits = [limit(settings["max_num_frames_per_episode"], 1)]
    limits.append(limit(env.kwargs.get("max_episode_steps"), step))
    for wrapper in env.wrappers:
        if _name(wrapper) == "TimeLimit":
            limits.append(limit(wrapper.kwargs.get("max_episode_steps"), step))
        elif repeats := _REPEATS.get(_name(wrapper)):
            times = wrapper.kwargs.get(*repeats)
            step *= max(times, 1) if isinstance(times, int) else 1
    return step, min(*limits, limit(max_episode_steps, step))


def _name(wrapper: WrapperConfig) -> str:
    return wrapper.id.partition(":")[2]


@cache
def _table() -> dict[str, dict[str, str]]:
    text = (files("qfleet.results") / "atari57_scores.csv").read_text(encoding="utf-8")
    return {row["game"]: row for row in csv.DictReader(text.splitlines())}
