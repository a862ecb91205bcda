"""Read recordings as people have them."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from etkit.errors import UsageError, require_type
from etkit.inputs.containers import open_container, reason

_BLOCK_SECONDS = 30
_COUNTED = ("flac", "mov")  # formats whose header has the exact length. FFmpeg passes over what they have lost.
_LOUDEST = 16  # floats past it are on the scale of integers


class _Padded(Exception):
    """A file's sound ends at this byte, and what follows is no sound."""


def read_audio(source: Any, rate: int, max_seconds: int) -> np.ndarray:
    """Mono float32 samples at `rate`. An array is taken to be mono, and at that rate already."""
    if isinstance(source, str | os.PathLike):
        samples = _decoded(Path(source).expanduser(), rate, max_seconds * rate)
    else:
        samples = _as_floats(_array(source))
    _require_sound(samples, source, rate, f" of up to {max_seconds} s")
    if len(samples) > max_seconds * rate:
        raise UsageError(
            f"{_name(source)} is longer than the {max_seconds} s that this bundle takes.",
            "Cut it into parts, or export with a larger limit: see docs/recipes.md.",
        )
    return samples


class Recording:
    """A sound of any length, as `read_audio` takes it, of which only a little is in memory at a time."""

    def __init__(self, source: Any, rate: int) -> None:
        self.position = 0  # in samples
        self.seconds: float | None = None  # of the whole, where the file tells
        self._source, self._rate = source, rate
        self._ahead = np.zeros(0, np.float32)
        self._blocks = (
            self._of_file(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else self._of_array()
        )
        _require_sound(self.ahead(1), source, rate)

    def ahead(self, count: int) -> np.ndarray:
        """The next `count` samples, or all that are left."""
        while len(self._ahead) < count and (block := next(self._blocks, None)) is not None:
            _require_sound(block, self._source, self._rate)
            self._ahead = np.concatenate([self._ahead, block])
        return self._ahead[:count]

    def skip(self, count: int) -> None:
        self._ahead, self.position = self._ahead[count:], self.position + count

    def _of_array(self) -> Iterator[np.ndarray]:
        samples, size = _array(self._source), _BLOCK_SECONDS * self._rate
        if samples.ndim != 1:
            raise _not_mono(self._source, self._rate)
        self.seconds = len(samples) / self._rate
        return (_as_floats(samples[start : start + size]) for start in range(0, len(samples), size))

    def _of_file(self, path: Path) -> Iterator[np.ndarray]:
        frames, count = [], 0
        with _explained(path), path.open("rb") as file, contextlib.suppress(_Padded), open_container(file) as container:
            self.seconds = container.duration and container.duration / 1e6
            for frame in _frames(container, self._rate):
                frames.append(frame)
                count += frame.samples
                if count >= _BLOCK_SECONDS * self._rate:
                    yield _mono(frames)
                    frames, count = [], 0
        if frames:
            yield _mono(frames)


def window_features(processor: Any, samples: np.ndarray) -> Tensor:
    """A recognizer's input for up to one window of samples."""
    extractor = processor.feature_extractor
    return extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]


def _name(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "The audio"


def _array(source: Any) -> np.ndarray:
    require_type("audio", source, np.ndarray | Tensor, "a file's path, or an array of samples")
    return np.asarray(source)


def _not_mono(source: Any, rate: int) -> UsageError:
    return UsageError(
        f"{_name(source)} is not one channel of finite samples.", f"Give mono float samples at {rate} Hz."
    )


def _require_sound(samples: np.ndarray, source: Any, rate: int, limit: str = "") -> None:
    if samples.ndim != 1 or not np.isfinite(samples).all():
        raise _not_mono(source, rate)
    if not len(samples):
        raise UsageError(f"{_name(source)} has no samples.", f"Give a recording{limit} with some sound in it.")


def _as_floats(samples: np.ndarray) -> np.ndarray:
    """Integer samples span their type's range."""
    if samples.dtype.kind == "f":
        peak = np.abs(samples).max(initial=0)
        if peak > _LOUDEST:
            raise UsageError(f"These float samples reach {peak:g}.", "Give floats from -1 to 1, or int16.")
        return samples.astype(np.float32)
    if samples.dtype.kind not in "iu" or samples.itemsize > 4:
        raise UsageError(
            f"Samples of type {samples.dtype} don't say how loud they are.", "Give floats from -1 to 1, or int16."
        )
    half = 2 ** (8 * samples.itemsize - 1)
    return (samples / half - (samples.dtype.kind == "u")).astype(np.float32)


def _frames(container: Any, rate: int) -> Iterator[Any]:
    """The sound's frames at `rate`. Raises _Padded after the last, if the file goes on with something else."""
    import av

    resampler, has_sound, failure, end = av.AudioResampler("flt", rate=rate), False, None, 0
    stream, length = container.streams.audio[0], 0
    for packet in container.demux(stream):
        length += packet.duration or 0
        try:
            resampled = [part for frame in packet.decode() for part in resampler.resample(frame)]
        except av.InvalidDataError as error:
            failure, end = error, end or packet.pos or 0
            continue
        if failure and packet.size:  # sound after the bad part: the file is damaged
            raise failure
        has_sound = has_sound or bool(resampled)
        yield from resampled
    if failure and not (has_sound and end):
        raise failure
    if container.format.name.startswith(_COUNTED) and ((stream.duration or 0) - length) * stream.time_base > 0.5:
        raise ValueError("it is damaged, or cut short")
    yield from resampler.resample(None)
    if failure:
        raise _Padded(end)


def _first_frames(file: IO[bytes], rate: int, limit: int) -> list[Any]:
    """Up to a little more than `limit` samples."""
    frames, count = [], 0
    try:
        with open_container(file) as container:
            for frame in _frames(container, rate):
                frames.append(frame)
                count += frame.samples
                if count > limit:
                    break
    except _Padded as padded:  # which also makes FFmpeg distrust the length in an MP3's header
        file.seek(0)
        return _first_frames(io.BytesIO(file.read(padded.args[0])), rate, limit)
    return frames


def _mono(frames: list[Any]) -> np.ndarray:
    names = [channel.name for channel in frames[0].layout.channels]
    return _mixed(np.concatenate([frame.to_ndarray().reshape(-1, len(names)) for frame in frames]), names)


def _mixed(channels: np.ndarray, names: list[str]) -> np.ndarray:
    """The mean of mono or stereo. In surround sound, speech is often in one channel: a silent one doesn't count."""
    if len(names) <= 2 or not channels.any():
        return channels.mean(axis=1)
    speakers = channels[:, [name != "LFE" for name in names]]
    levels = np.linalg.norm(speakers, axis=0) + 1e-20
    return speakers.sum(axis=1) * (levels.max() / levels.sum())


def _decoded(path: Path, rate: int, limit: int) -> np.ndarray:
    """The file's samples, but not many more than `limit`."""
    with _explained(path, f" of up to {limit // rate} s"), path.open("rb") as file:
        frames = _first_frames(file, rate, limit)
    return _mono(frames) if frames else np.zeros(0, np.float32)


@contextlib.contextmanager
def _explained(path: Path, limit: str = "") -> Iterator[None]:
    import av

    try:
        yield
    except (OSError, av.FFmpegError, IndexError, ValueError) as error:
        cause = f"Can't read the audio {path}: {reason(path, error, 'sound')}."
        if isinstance(error, FileNotFoundError):
            raise UsageError(cause, f"Check the path, which has to name a recording{limit}.") from error
        raise UsageError(cause, f"Give a whole WAV, FLAC, MP3, OGG or M4A file{limit}.") from error
