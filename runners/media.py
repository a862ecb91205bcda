"""A picture or a clip as an app prepares it: resize and tile by etkit.json's rule, then run preprocessor.pte."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from executorch.runtime import Runtime
from PIL import Image, ImageOps

Segment = str | torch.Tensor


@functools.cache
def load_method(path: Path, name: str) -> Any:
    return _load_program(path).load_method(name)


@functools.cache
def _load_program(path: Path) -> Any:
    return Runtime.get().load_program(path)


def media_segments(file: str, folder: Path, medium: dict[str, Any]) -> list[Segment]:
    """`medium` is an entry of etkit.json's `media`."""
    preprocessor = load_method(folder / medium["preprocessor"], "forward")

    def prepared(data: np.ndarray) -> torch.Tensor:
        return preprocessor.execute([torch.from_numpy(data)])[0]

    if medium["audio"]:
        samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
        mono = soxr.resample(samples.mean(axis=1), rate, medium["audio"]["sample_rate"])
        return [chunk[None].clone() for chunk in prepared(mono)]
    picture = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    parts = _tiles(picture, medium["preparation"], medium["unit_shape"][3], medium["unit_shape"][2])
    return [part if isinstance(part, str) else prepared(np.array(part)) for part in parts]


def _tiles(picture: Image.Image, rule: dict[str, Any], width: int, height: int) -> Iterator[str | Image.Image]:
    resample = Image.Resampling[rule["resample"].upper()]
    if rule["rule"] == "crop":
        size = [int(rule["shortest_edge"] * side / min(picture.size)) for side in picture.size]
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        picture = picture.resize((size[0], size[1]), resample).crop((left, top, left + width, top + height))
    elif rule["rule"] == "tile":
        size = [int(rule["longest_edge"] * side / max(picture.size)) for side in picture.size]
        picture = picture.resize((max(1, size[0] + size[0] % 2), max(1, size[1] + size[1] % 2)), resample)
        columns, rows = math.ceil(picture.width / width), math.ceil(picture.height / height)
        if rule["split"] and columns * rows > 1:
            picture = picture.resize((columns * width, rows * height), resample)
            for row in range(rows):
                for column in range(columns):
                    yield rule["before_tile"].format(row=row + 1, column=column + 1)
                    yield picture.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
                yield rule["after_row"]
            yield rule["after_tiles"]
        yield rule["before_thumbnail"]
    yield picture.resize((width, height), resample)
