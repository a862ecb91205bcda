"""Read pictures as people have them."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from etkit.errors import UsageError, require_type

MAX_PIXELS = 256_000_000  # above the largest phone sensors' 200 million
# A file of wide samples doesn't say which value is white. These are the conventions, and the first that fits is taken.
_WHITES = {"I": (255, 2**16 - 1, 2**31 - 1, 2**32 - 1), "F": (1, 255, 2**16 - 1)}
_OVERSHOOT = 0.25  # of white: filters leave floats a little outside their range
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
