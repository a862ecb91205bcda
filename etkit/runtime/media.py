"""Read pictures and recordings as people have them."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from etkit.errors import UsageError, first_line

MAX_PIXELS = 256_000_000  # above the largest phone sensors' 200 million


def read_image(source: str | Path | Image.Image) -> Image.Image:
    """An upright RGB picture, with white behind what is transparent."""
    if isinstance(source, Image.Image):
        return _plain(source)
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
            return _plain(image)
    except UsageError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or not a picture"
        raise UsageError(f"Can't read the image {source}: {reason}.", "Give a JPEG, PNG, WebP or HEIC file.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = own_limit


def _plain(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_audio(source: str | Path | np.ndarray, rate: int, max_seconds: int) -> np.ndarray:
    """Mono float32 samples at `rate`. An array is taken to be that already."""
    is_array = isinstance(source, np.ndarray)
    name = "The audio" if is_array else source
    samples = (
        np.asarray(source, np.float32)
        if is_array
        else _decoded(Path(str(source)).expanduser(), rate, max_seconds * rate)
    )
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


def _decoded(path: Path, rate: int, limit: int) -> np.ndarray:
    """The file's samples, but not many more than `limit`."""
    import av

    resampler, parts, count = av.AudioResampler("fltp", rate=rate), [np.zeros(0, np.float32)], 0

    def add(frame: Any) -> None:
        nonlocal count
        for resampled in resampler.resample(frame):
            parts.append(resampled.to_ndarray().mean(axis=0))
            count += resampled.samples

    try:
        # A playlist could otherwise make FFmpeg open other files and addresses.
        with path.open("rb") as file, av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
            for frame in container.decode(audio=0):
                add(frame)
                if count > limit:
                    break
            add(None)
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
    return np.concatenate(parts)
