"""Writing pictures to an MP4 or a GIF, one at a time, so that length costs no memory."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import av
import numpy as np
from av.filter import Graph

from qfleet_core.spec import Array

_GIF_MOST_FPS = 50
"""Browsers slow down a GIF that is any faster."""


class Video:
    """A GIF, or H.264 in the pixel format that every player takes, whose sides must be even."""

    def __init__(self, file: BinaryIO, fps: float, gif: bool) -> None:
        self._gif, self._fps = gif, Fraction(fps).limit_denominator(1000)
        self._rate = min(self._fps, Fraction(_GIF_MOST_FPS)) if gif else self._fps
        self._container = av.open(file, "w", format="gif" if gif else "mp4")
        if gif:  # FFmpeg's differences between frames go wrong when their palettes differ
            self._stream = self._container.add_stream("gif", self._rate, {"gifflags": "0"})
        else:
            options = {"crf": "18", "preset": "veryfast"}
            self._stream = self._container.add_stream("libx264", self._rate, options)
        self._stream.codec_context.pix_fmt = "pal8" if gif else "yuv420p"
        self._pictures = self._frames = 0

    def add(self, picture: Array) -> None:
        """[height, width, 3] bytes. It is scaled to the size of the first."""
        self._pictures += 1
        if (self._pictures - 1) / self._fps < self._frames / self._rate:
            return
        if not self._gif:
            height, width, _ = picture.shape
            picture = np.pad(picture, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        codec = self._stream.codec_context
        if not self._frames:
            codec.height, codec.width, _ = picture.shape
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
        if self._gif:
            frame = _in_own_palette(frame.reformat(codec.width, codec.height, "argb"))
        frame.pts, frame.time_base = self._frames, 1 / self._rate
        self._container.mux(self._stream.encode(frame))
        self._frames += 1

    def close(self) -> None:
        if self._frames:
            self._container.mux(self._stream.encode())
        self._container.close()


def _in_own_palette(frame: av.VideoFrame) -> av.VideoFrame:
    """Exact up to 256 colours. FFmpeg chooses only among more, because it rounds what it keeps."""
    pixels = frame.to_ndarray().view(np.uint32)[..., 0]
    if len(colours := np.unique(pixels)) <= 256:
        palette = np.resize(colours, (256, 1)).view(np.uint8)
        indices = colours.searchsorted(pixels).astype(np.uint8)
        return av.VideoFrame.from_ndarray((indices, palette), format="pal8")
    graph = Graph()
    source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=Fraction(1))
    split, choose = graph.add("split"), graph.add("palettegen")
    paint = graph.add("paletteuse", "dither=none")
    graph.link_nodes(source, split, paint, graph.add("buffersink"))
    split.link_to(choose, output_idx=1)
    choose.link_to(paint, input_idx=1)
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()


@contextmanager
def open_video(path: Path, fps: float) -> Iterator[Video]:
    """The file appears, or is replaced, only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".video") as folder:
        partial, gif = Path(folder, path.name), path.suffix.lower() == ".gif"
        with partial.open("wb") as file, closing(Video(file, fps, gif)) as video:
            yield video
        partial.replace(path)
