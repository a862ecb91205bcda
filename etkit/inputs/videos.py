"""Read videos as people have them, a frame at a time."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from etkit.errors import UsageError, require_type
from etkit.inputs.containers import open_container, reason
from etkit.inputs.pictures import read_image

MAX_PIXELS = 8192 * 4320  # of a frame
_MAY_BE_MISSING = 0.5  # seconds by which a file's header and its packets can disagree
_INDEXED = ("mov", "matroska")  # formats in which a seek is exact
_WORTH_A_SEEK = 8  # frames: the decoder's threads are that far ahead


class Footage:
    """A video file. Making one counts its frames, and decodes none."""

    def __init__(self, source: Any, max_seconds: int) -> None:
        require_type("videos", source, str | os.PathLike | io.BytesIO, "video files")
        self._source = source if isinstance(source, io.BytesIO) else Path(source).expanduser()
        self.name = "the video" if isinstance(source, io.BytesIO) else f"the video {source}"
        self._keyframes: dict[int, int] = {}  # the time stamps at which decoding can start, by the frame's number
        with self._opened() as (container, stream):
            self._require_within((container.duration or 0) / 1e6, max_seconds)
            self.height, self.width = stream.height, stream.width
            if self.height * self.width > MAX_PIXELS:
                raise UsageError(f"The frames of {self.name} are larger than 8K.", "Scale it down.")
            self.count, seconds = self._scanned(container, stream, max_seconds)
            # Only a header that counts the frames has their true mean rate.
            self.rate = float(stream.average_rate if stream.frames and stream.average_rate else self.count / seconds)

    @property
    def seconds(self) -> float:
        return self.count / self.rate

    def frames(self, indices: Sequence[int]) -> Iterator[Tensor]:
        """The frames of these rising numbers, upright, as bytes [3, height, width]."""
        with self._opened() as (container, stream):
            stream.thread_type = "AUTO"
            numbered, reached = enumerate(container.decode(stream)), 0
            for index in indices:
                start = max((number for number in self._keyframes if number <= index), default=0)
                if start > reached + _WORTH_A_SEEK:
                    numbered = enumerate(_decoded_from(container, stream, self._keyframes[start]), start)
                reached = index
                frame = next((frame for number, frame in numbered if number == index or frame.is_corrupt), None)
                if frame is None or frame.is_corrupt:
                    raise ValueError("it is damaged")
                yield self._upright(frame)

    def _upright(self, frame: Any) -> Tensor:
        is_transparent = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        pixels = frame.to_ndarray(format="rgba" if is_transparent else "rgb24", width=self.width, height=self.height)
        if is_transparent:
            pixels = np.asarray(read_image(Image.fromarray(pixels)))
        return torch.from_numpy(np.rot90(pixels, round(frame.rotation / 90)).copy()).permute(2, 0, 1)

    def _scanned(self, container: Any, stream: Any, max_seconds: int) -> tuple[int, float]:
        """How many frames are shown, and for how long."""
        stamps, keys, first, last, end = [], set(), np.inf, 0.0, 0.0
        for packet in container.demux():
            if not packet.size or packet.is_discard:  # a trimmed video keeps what its first frame is predicted from
                continue
            start = float((packet.pts or packet.dts or 0) * packet.time_base)
            stop = start + float((packet.duration or 0) * packet.time_base)
            end = max(end, stop)
            if packet.stream.index == stream.index:
                stamps.append(packet.pts)
                keys.update([packet.pts] * packet.is_keyframe)
                first, last = min(first, start), max(last, stop)
                self._require_within(last - first, max_seconds)
        if end < (container.duration or 0) / 1e6 - _MAY_BE_MISSING:
            raise ValueError("it is cut short")
        if len(stamps) < 2 or last <= first:
            raise UsageError(f"There is only one frame in {self.name}.", "Give it as a picture.")
        if container.format.name.startswith(_INDEXED) and None not in stamps:
            self._keyframes = {number: stamp for number, stamp in enumerate(sorted(stamps)) if stamp in keys}
        return len(stamps), last - first

    def _require_within(self, seconds: float, max_seconds: int) -> None:
        if seconds > max_seconds + _MAY_BE_MISSING:
            raise UsageError(f"A bundle takes up to {max_seconds} s of video, and {self.name} is longer.", "Trim it.")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        import av

        source = self._source
        try:
            file = io.BytesIO(source.getvalue()) if isinstance(source, io.BytesIO) else source.open("rb")
            with file, open_container(file) as container:
                if container.format.name == "tty":  # FFmpeg would draw it as a terminal does
                    raise ValueError("it is text")
                yield container, container.streams.video[0]
        except UsageError:
            raise
        except (OSError, av.FFmpegError, IndexError, ValueError) as error:
            cause = f"Can't read {self.name}: {reason(source, error, 'video')}."
            raise UsageError(cause, "Give a whole MP4, MOV or WebM file.") from error


def _decoded_from(container: Any, stream: Any, stamp: int) -> Iterator[Any]:
    container.seek(stamp, stream=stream)
    return (frame for frame in container.decode(stream) if frame.pts >= stamp)
