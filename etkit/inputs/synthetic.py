"""Seeded pictures, sounds and videos, for checks and calibration that need no download."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from etkit.inputs.messages import Source
from etkit.spec.media import Kind, Medium

_WORDS = ["OPEN", "Platform 4", "Total: 18.50", "North Street", "Chapter 7", "EXIT", "Fresh bread", "12:45"]


def sample(medium: Medium, kind: Kind, seed: int, units: float = 1) -> Source:
    """What suits `medium`. Where sizes can vary it fills that much of a unit, and is wide or tall by turns."""
    if audio := medium.audio:
        return kind, sound(seed, min(audio.unit_seconds * units, audio.max_seconds), audio.sample_rate)
    if kind == "video":
        return kind, video(seed, frames=max(2, round(12 * units)), rate=2)
    if not medium.cell:
        return kind, picture(seed, medium.unit_shape[3], medium.unit_shape[2])
    side, stretch = medium.cell * math.sqrt(units * medium.tokens_per_unit), 0.7 if seed % 2 else 1.3
    return kind, picture(seed, round(side * stretch), round(side / stretch))


def video(seed: int, frames: int, rate: int, width: int = 160, height: int = 96) -> io.BytesIO:
    """A file of a pan across a picture, stored without loss."""
    import av

    file, scene = io.BytesIO(), np.asarray(picture(seed, 2 * width, height))
    with av.open(file, "w", format="mov") as container:
        stream: Any = container.add_stream("png", rate=rate, width=width, height=height, pix_fmt="rgb24")
        for number in range(frames):
            left = number * width // frames
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + width].copy())))
        container.mux(stream.encode())
    return file


def picture(seed: int, width: int, height: int) -> Image.Image:
    """Texture at every scale, as photographs have; then shapes, and writing in every other picture."""
    random = np.random.default_rng(seed)
    pixels = np.zeros((height, width, 3)) + random.uniform(70, 190, 3)
    for cells in (2, 4, 8, 16, 32, 64, 128, 256):
        noise = random.normal(size=(cells, cells, 1)) + 0.4 * random.normal(size=(cells, cells, 3))
        layer = Image.fromarray((128 + 30 * noise).clip(0, 255).astype(np.uint8)).resize(
            (width, height), Image.Resampling.BICUBIC
        )
        pixels += (np.asarray(layer) - 128.0) * cells ** -random.uniform(0.05, 0.4)
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for _ in range(seed % 5):
        corners = [(x * width, y * height) for x, y in np.sort(random.random((2, 2)), axis=0)]
        shape = draw.ellipse if random.random() < 0.5 else draw.rectangle
        shape(corners, fill=tuple(random.integers(0, 256, 3).tolist()))
    for line in range(3 * (seed % 2)):
        draw.text(
            (width / 8, height * (line + 1) / 5), str(random.choice(_WORDS)), "black", font_size=max(8, height // 10)
        )
    return image.filter(ImageFilter.GaussianBlur(0.5))


def sound(seed: int, seconds: float, rate: int) -> np.ndarray:
    """Syllables of a gliding voice with moving resonances, with hiss and pauses between them."""
    random = np.random.default_rng(seed)
    time = np.arange(int(seconds * rate)) / rate

    def wandering(low: float, high: float, per_second: float) -> np.ndarray:
        knots = np.arange(0, seconds + 1, 1 / per_second)
        return np.interp(time, knots, random.uniform(low, high, len(knots)))

    pitch, resonances = wandering(90, 240, 3), [wandering(300, 900, 6), wandering(900, 2600, 6)]
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    voice = sum(np.sin(k * phase) / (1 + ((k * pitch - peak) / 150) ** 2) for k in range(1, 17) for peak in resonances)
    hiss = random.normal(size=len(time)) * (0.002 + wandering(-0.08, 0.04, 8).clip(0))
    return (0.1 * voice * wandering(-0.4, 1, 7).clip(0) + hiss).astype(np.float32)
