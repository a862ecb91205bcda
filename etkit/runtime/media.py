"""Read pictures and recordings as people have them."""

import io
import os
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from etkit.errors import UsageError, first_line, require_type

MAX_PIXELS = 256_000_000  # above the largest phone sensors' 200 million
# A file of wide samples doesn't say which value is white. These are the conventions, and the first that fits is taken.
_WHITES = {"I": (255, 2**16 - 1, 2**31 - 1, 2**32 - 1), "F": (1, 255, 2**16 - 1)}
_OVERSHOOT = 0.25  # of white: filters leave floats a little outside their range
_LOUDEST = 16  # floats past it are on the scale of integers
_SAMPLE_FORMAT, _UNSIGNED = 339, (1,)  # a TIFF's tag


def read_image(source: str | Path | Image.Image) -> Image.Image:
    """An upright RGB picture, with white behind what is transparent."""
    if isinstance(source, Image.Image):
        return _plain(source, "The picture")
    require_type("images", source, str | os.PathLike, "files or PIL images")
    import pillow_heif

    pillow_heif.register_heif_opener()
    own_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(Path(source).expanduser()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UsageError(
                    f"{source} has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}.",
                    "Scale it down.",
                )
            return _plain(image, source)
    except UsageError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or not a picture"
        raise UsageError(f"Can't read the image {source}: {reason}.", "Give a JPEG, PNG, WebP or HEIC file.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = own_limit


def _plain(image: Image.Image, name: object) -> Image.Image:
    is_unsigned = image.format == "TIFF" and getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # wide grey, which `convert` would clip rather than scale
        pixels = np.asarray(image)
        pixels = pixels.view(np.uint32) if is_unsigned and image.mode == "I" else pixels
        scaled = pixels * np.float32(255 / _white(pixels, image.mode, name))
        image = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _white(pixels: np.ndarray, mode: str, name: object) -> int:
    low, high, margin = float(pixels.min()), float(pixels.max()), _OVERSHOOT if mode == "F" else 0
    for white in _WHITES.get(mode, [2**16 - 1]):
        if -margin * high <= low and high <= (1 + margin) * white:
            return white
    raise UsageError(
        f"{name} has values from {low:g} to {high:g}, which don't say what is black and what is white.",
        "Save it with 8 bits a sample.",
    )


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
        if (peak := np.abs(samples).max(initial=0)) > _LOUDEST:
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
            if (count := count + sum(frame.samples for frame in resampled)) > limit:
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
        reason = (
            "it is empty"
            if path.is_file() and not path.stat().st_size
            else getattr(error, "strerror", None) or first_line(error)
        )
        reason = "it has no sound track" if isinstance(error, IndexError) else reason
        raise UsageError(
            f"Can't read the audio {path}: {reason}.",
            f"Give a WAV, FLAC, MP3, OGG or M4A file of up to {limit // rate} s.",
        ) from error
    if not frames:
        return np.zeros(0, np.float32)
    names = [channel.name for channel in frames[0].layout.channels]
    return _mixed(np.concatenate([frame.to_ndarray().reshape(-1, len(names)) for frame in frames]), names)
