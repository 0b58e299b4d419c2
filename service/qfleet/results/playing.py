"""`qfleet.play`: evaluation's episodes, one after another, on film if asked."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from qfleet.results import atari_scores
from qfleet.results.policies import read_policy
from qfleet.results.scoring import Scores, score_policy
from qfleet.runs.folder import Which
from qfleet.runs.storage import Location
from qfleet_actors import atari
from qfleet_actors.wrapping import Env
from qfleet_core.errors import BadInputError, require_extra
from qfleet_core.spec import Array

Outcome = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]

_log = logging.getLogger("qfleet")

_ATARI_FPS = 60
_ATARI_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160}
_DEFAULT_FPS = 30
_MOST_SECONDS = 4 * 3600


class ColourScreen(gym.Wrapper[Any, Any, Any, Any]):
    """Renders an Atari game, which ALE's vector environment cannot do.

    A second game, unshrunk and in colour, gets the same seeds and actions and so stays in step.
    """

    def __init__(self, game: Env, settings: dict[str, Any]) -> None:
        super().__init__(game)
        self._twin = atari.AtariGame(settings | _ATARI_SCREEN)
        self._screen: Array | None = None
        self.metadata = {"render_fps": _ATARI_FPS / settings["frameskip"]}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._screen, _ = self._twin.reset(seed=seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Outcome:
        self._screen = self._twin.step(action)[0]
        return self.env.step(action)

    def render(self) -> Any:
        return self._screen

    def close(self) -> None:
        self._twin.close()
        super().close()


class Camera(gym.Wrapper[Any, Any, Any, Any]):
    """Hands on a picture after each reset and step, until it has taken `most_pictures`."""

    def __init__(self, env: Env, keep: Callable[[Array], None], most_pictures: int) -> None:
        super().__init__(env)
        self._keep, self._pictures_left = keep, most_pictures

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        start = self.env.reset(seed=seed, options=options)
        self._shoot()
        return start

    def step(self, action: Any) -> Outcome:
        outcome = self.env.step(action)
        self._shoot()
        return outcome

    def _shoot(self) -> None:
        if self._pictures_left > 0:
            self._keep(_picture(self.env))
        elif self._pictures_left == 0:
            _log.warning("The video has reached --max-seconds. The rest is played unrecorded.")
        self._pictures_left -= 1


def play(
    run: Location,
    video: Location | None = None,
    *,
    policy: Which = "best",
    episodes: int = 1,
    seed: int = 0,
    max_seconds: float = 300.0,
    redis: str | None = None,
    trust: bool = False,
) -> Scores:
    """Plays the episodes that `evaluate` plays for this seed, into an .mp4 or .gif if given.

    The video ends after `max_seconds` of its own time. The episodes are still played to the end.
    """
    if not 0 < max_seconds <= _MOST_SECONDS:
        raise BadInputError(
            f"--max-seconds {max_seconds:g} should be above 0 and at most {_MOST_SECONDS:,}."
        )
    path = None if video is None else _video_path(video)
    saved, which = read_policy(run, policy, redis, trust)
    if path is None:
        return score_policy(saved, which, episodes=episodes, envs=1, seed=seed)
    from qfleet.results.video import open_video

    played = saved.info.eval_env
    game = atari_scores.game_settings(played) if atari_scores.is_native(played) else None
    with ExitStack() as stack:

        def film(env: Env) -> Env:
            env = env if game is None else with_colour_screen(env, game)
            fps = env.metadata.get("render_fps") or _DEFAULT_FPS
            writer = stack.enter_context(open_video(path, fps))
            return Camera(env, writer.add, math.ceil(max_seconds * fps))

        return score_policy(
            saved, which, episodes=episodes, envs=1, seed=seed, render=game is None, wrap=film
        )


def _video_path(video: Location) -> Path:
    path = Path(video).expanduser()
    if path.suffix.lower() not in (".mp4", ".gif") or path.is_dir() or "://" in str(video):
        raise BadInputError(f"--video {video} should be a local file that ends in .mp4 or .gif.")
    require_extra("video", "A video", "av")
    return path


def with_colour_screen(env: Env, settings: dict[str, Any]) -> Env:
    """Beneath any wrappers, since they may change or repeat actions."""
    if not isinstance(env, gym.Wrapper):
        return ColourScreen(env, settings)
    env.env = with_colour_screen(env.env, settings)
    return env


def _picture(env: Env) -> Array:
    """[height, width, 3] bytes."""
    try:
        picture: Array = np.asarray(env.render())
    except gym.error.DependencyNotInstalled as error:
        require_extra("video", "Drawing this environment", "pygame")
        raise BadInputError(f"The environment cannot be drawn: {error}") from None
    except NotImplementedError:
        picture = np.empty(0)
    if picture.ndim != 3 or picture.shape[2] not in (3, 4) or not picture.size:
        raise BadInputError(
            'The environment gives no picture. With render_mode="rgb_array", its render() should '
            "return an array of shape (height, width, 3). Or play without --video."
        )
    if picture.dtype.kind == "f" and picture.max() <= 1:
        picture = picture * 255
    return np.ascontiguousarray(picture[..., :3].clip(0, 255), np.uint8)
