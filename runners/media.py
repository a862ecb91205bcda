"""A picture, a sound or a video as an app prepares it: by etkit.json's rules, and then through its preprocessor."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import videos
from executorch.runtime import Runtime
from pictures import tiles
from PIL import Image, ImageOps

Segment = str | torch.Tensor


@functools.cache
def load_method(path: Path, name: str) -> Any:
    return _load_program(path).load_method(name)


@functools.cache
def _load_program(path: Path) -> Any:
    return Runtime.get().load_program(path)


def media_segments(kind: str, file: str, folder: Path, medium: dict[str, Any], is_low: bool) -> list[Segment]:
    """`medium` is an entry of etkit.json's `media`."""
    preprocessor = load_method(folder / medium["preprocessor"], "forward")

    def prepared(*inputs: np.ndarray) -> torch.Tensor:
        return preprocessor.execute([*map(torch.from_numpy, inputs)])[0]

    def unit(frames: list[Image.Image]) -> torch.Tensor:
        if not medium.get("cell"):
            return prepared(np.array(frames[0]))
        cell, count = medium["cell"], medium["video"]["frames_per_unit"] if medium["video"] else 1
        bitmaps = np.array(frames * (count // len(frames)))  # a picture stands for each frame of a unit
        return prepared(bitmaps.reshape(count, -1, cell * cell * 3), np.array([frames[0].width // cell]))

    if kind == "audio":
        samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
        mono = soxr.resample(samples.mean(axis=1), rate, medium["audio"]["sample_rate"])
        return [chunk[None].clone() for chunk in prepared(mono)]
    if kind == "video":
        return [part if isinstance(part, str) else unit(part) for part in videos.units(file, medium)]
    picture = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    parts = tiles(picture, medium["preparation"], medium, is_low)
    return [part if isinstance(part, str) else unit([part]) for part in parts]
