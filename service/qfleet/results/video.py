"""Writing pictures to an MP4 or a GIF, one at a time, so that length costs no memory."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import av
import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

from qfleet_core.spec import Array

_GIF_MOST_FPS = 50
"""Browsers slow down a GIF that is any faster."""


class Mp4:
    """H.264 in the pixel format that every player takes, which needs sides of even length."""

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self._container = av.open(file, "w", format="mp4")
        self._stream = self._container.add_stream(
            "libx264",
            rate=Fraction(fps).limit_denominator(1000),
            options={"crf": "18", "preset": "veryfast"},
        )
        self._stream.pix_fmt = "yuv420p"
        self._started = False

    def add(self, picture: Array) -> None:
        height, width, _ = picture.shape
        even = np.pad(picture, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if not self._started:
            self._stream.height, self._stream.width, _ = even.shape
            self._started = True
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24")
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._started:
            self._container.mux(self._stream.encode())
        self._container.close()


class Gif:
    """Each frame holds only the rectangle that changed, with a palette of its own."""

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self._file, self._fps = file, fps
        self._shown: Image.Image | None = None
        self._pictures = self._centiseconds = 0

    def add(self, picture: Array) -> None:
        self._pictures += 1
        delay = round(100 * self._pictures / self._fps) - self._centiseconds
        if self._shown and delay < 100 / _GIF_MOST_FPS:
            return
        image, box = Image.fromarray(picture), None
        if self._shown is None:
            self._file.writelines(GifImagePlugin.getheader(image.quantize(), info={"loop": 0})[0])
        else:
            image = image.resize(self._shown.size)
            box = ImageChops.difference(image, self._shown).getbbox() or (0, 0, 1, 1)
        self._file.writelines(
            GifImagePlugin.getdata(
                image.crop(box).quantize(),
                offset=box[:2] if box else (0, 0),
                duration=10 * delay,
                disposal=1,
                include_color_table=True,
            )
        )
        self._shown, self._centiseconds = image, self._centiseconds + delay

    def close(self) -> None:
        self._file.write(b";")


@contextmanager
def open_video(path: Path, fps: float) -> Iterator[Mp4 | Gif]:
    """The file appears, or is replaced, only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".video") as folder:
        partial, kind = Path(folder, path.name), Gif if path.suffix.lower() == ".gif" else Mp4
        with partial.open("wb") as file, closing(kind(file, fps)) as video:
            yield video
        partial.replace(path)
