"""Read recordings as people have them."""

import io
import os
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from etkit.errors import UsageError, first_line, require_type

_LOUDEST = 16  # floats past it are on the scale of integers


def read_audio(source: Any, rate: int, max_seconds: int) -> np.ndarray:
    """Mono float32 samples at `rate`. An array is taken to be mono, and at that rate already."""
    if isinstance(source, str | os.PathLike):
        name, samples = str(source), _decoded(Path(source).expanduser(), rate, max_seconds * rate)
    else:
        require_type("audio", source, np.ndarray | Tensor, "files, or arrays of samples")
        name, samples = "The audio", _as_floats(np.asarray(source))
    if samples.ndim != 1 or not np.isfinite(samples).all():
        raise UsageError(f"{name} is not one channel of finite samples.", f"Give mono float samples at {rate} Hz.")
    if not len(samples):
        raise UsageError(f"{name} has no samples.", f"Give a recording of up to {max_seconds} s.")
    if len(samples) > max_seconds * rate:
        raise UsageError(
            f"{name} is longer than the {max_seconds} s that this bundle takes.",
            "Cut it into parts, or export with a larger limit: see docs/recipes.md.",
        )
    return samples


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


def _frames(file: IO[bytes], rate: int, limit: int) -> list[Any]:
    """The file's frames at `rate`, up to a little more than `limit` samples."""
    import av

    resampler, count, failure, end = av.AudioResampler("flt", rate=rate), 0, None, 0
    frames: list[Any] = []
    # A playlist could otherwise make FFmpeg open other files and addresses.
    with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
        for packet in container.demux(audio=0):
            try:
                resampled = [part for frame in packet.decode() for part in resampler.resample(frame)]
            except av.InvalidDataError as error:
                failure, end = error, end or packet.pos or 0
                continue
            if failure and packet.size:  # sound after the bad part: the file is damaged
                raise failure
            frames += resampled
            count += sum(frame.samples for frame in resampled)
            if count > limit:
                break
    if failure and not (frames and end):
        raise failure
    if failure:  # padding, which also makes FFmpeg distrust the length in an MP3's header
        file.seek(0)
        return _frames(io.BytesIO(file.read(end)), rate, limit)
    return frames + resampler.resample(None)


def _mixed(channels: np.ndarray, names: list[str]) -> np.ndarray:
    """The mean of mono or stereo. In surround sound, speech is often in one channel: a silent one doesn't count."""
    if len(names) <= 2 or not channels.any():
        return channels.mean(axis=1)
    speakers = channels[:, [name != "LFE" for name in names]]
    levels = np.linalg.norm(speakers, axis=0) + 1e-20
    return speakers.sum(axis=1) * (levels.max() / levels.sum())


def _decoded(path: Path, rate: int, limit: int) -> np.ndarray:
    """The file's samples, but not many more than `limit`."""
    import av

    try:
        with path.open("rb") as file:
            frames = _frames(file, rate, limit)
    except (OSError, av.FFmpegError, IndexError, ValueError) as error:
        raise UsageError(
            f"Can't read the audio {path}: {_reason(path, error)}.",
            f"Give a WAV, FLAC, MP3, OGG or M4A file of up to {limit // rate} s.",
        ) from error
    if not frames:
        return np.zeros(0, np.float32)
    names = [channel.name for channel in frames[0].layout.channels]
    return _mixed(np.concatenate([frame.to_ndarray().reshape(-1, len(names)) for frame in frames]), names)


def _reason(path: Path, error: Exception) -> str:
    if isinstance(error, IndexError):
        return "it has no sound track"
    if path.is_file() and not path.stat().st_size:
        return "it is empty"
    return getattr(error, "strerror", None) or first_line(error)
