"""From a video to the frames that an encoder takes and the text around them, by the `video` of etkit.json."""

import datetime
import math
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from pictures import Rule, tiles
from PIL import Image


def units(file: str, medium: dict[str, Any]) -> Iterator[str | list[Image.Image]]:
    video, (total, rate) = medium["video"], _measured(file)
    if total / rate > video["max_seconds"] + 0.5:
        raise ValueError(f"{file} is longer than {video['max_seconds']} s")
    text, group, indices = video["text"], video["frames_per_unit"], sampled(total, rate, video["sampling"])
    count, rule = len(indices), frame_rule(video, len(indices))
    frames = [
        tile for frame in _frames(file, indices) for tile in tiles(frame, rule, medium) if not isinstance(tile, str)
    ]
    words = text["counts"][count - 1] if "counts" in text else ""
    yield text["before"].format(count=words, duration=datetime.timedelta(seconds=int(total / rate)))
    for start in range(0, count, group):
        own = [min(number, count - 1) for number in range(start, start + group)]  # the last frame fills the last unit
        seconds = (indices[own[0]] / rate + indices[own[-1]] / rate) / 2
        clock = f"{int(seconds // 60):02}:{int(seconds % 60):02}"
        yield (text["between_units"] if start else "") + text["before_unit"].format(
            clock=clock, seconds=f"{seconds:.1f}"
        )
        yield [frames[number] for number in own]
        yield text["after_unit"]
    yield text["after"]


def sampled(total: int, rate: float, sampling: Rule) -> list[int]:
    """The numbers of the frames to take, of `total` at `rate` a second."""
    rule, per_second, most = sampling["rule"], sampling["per_second"], sampling["most"]
    if rule == "steps":
        return [number * total // min(most, total) for number in range(min(most, total))]
    wanted = total / rate * per_second
    count = min(max(int(wanted) if rule == "round" else round(wanted), sampling["least"]), most, total)
    if rule == "round":
        return np.linspace(0, total - 1, count).round().astype(int).tolist()
    has_margins = total / rate - 2 > most * per_second  # a long video's first and last second are left out
    first, last = (int(rate), min(int(total - rate), total - 1)) if has_margins else (0, total - 1)
    return sorted(set(np.linspace(first, last, count, dtype=int).tolist()))


def frame_rule(video: dict[str, Any], count: int) -> Rule:
    """The rule for each of `count` frames, which may have to share an area."""
    rule, group = video["preparation"], video["frames_per_unit"]
    if rule["rule"] != "fit":
        return rule
    share = max(min(video["max_frame_pixels"], rule["max_pixels"] // count), int(rule["min_pixels"] * 1.05))
    padded = math.ceil(count / group) * group
    return rule | {"min_pixels": rule["min_pixels"] / padded, "max_pixels": share * count / padded}


def _measured(file: str) -> tuple[int, float]:
    """The number of frames, and of frames a second."""
    with av.open(file) as container:
        stream = container.streams.video[0]
        total = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
        return total, float(stream.average_rate or 1)


def _frames(file: str, indices: list[int]) -> Iterator[Image.Image]:
    with av.open(file) as container:
        for number, frame in enumerate(container.decode(video=0)):
            if number in indices:
                yield frame.to_image().rotate(frame.rotation, expand=True)
