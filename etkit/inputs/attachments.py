"""Open a message's files, and refuse them as soon as they can't fit the context."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import torch

from etkit.errors import EtkitError, TooLong, UsageError, first_line
from etkit.inputs.adapters import Adapter
from etkit.inputs.messages import Attachment, Detail, Frames, Part, Source
from etkit.inputs.pictures import read_image
from etkit.inputs.sounds import read_audio
from etkit.inputs.videos import Footage
from etkit.spec.media import Kind, Medium


class Reader:
    def __init__(self, adapter: Adapter, media: Sequence[Medium], context: int) -> None:
        self._adapter, self._media, self._context = adapter, media, context

    def medium(self, kind: Kind) -> Medium:
        for medium in self._media:
            if kind in medium.kinds:
                return medium
        cause = "takes no video" if kind == "video" else f"has no {kind} encoder"
        raise UsageError(
            f"This bundle {cause}.", f"Leave out the {kind}, or export a model with it: see docs/media.md."
        )

    def read(self, sources: Sequence[Source], detail: Detail) -> list[Part]:
        if detail not in get_args(Detail):
            raise UsageError(f"`detail` can't be {detail!r}.", "Pass 'low' or 'high'.")
        media = [None if kind == "text" else self.medium(kind) for kind, _ in sources]
        self.require_room(sum(medium.tokens_per_unit for medium in media if medium and medium.variable_axis is None))
        parts: list[Part] = []
        positions = 0
        for (kind, source), medium in zip(sources, media, strict=True):
            if medium is None:
                parts.append(source)
                continue
            with processor_blamed():
                attachment, taken = self._opened(kind, source, medium, detail)
            parts.append(attachment)
            positions += taken
            self.require_room(positions)  # before the next one takes memory
        return parts

    def require_room(self, positions: float) -> None:
        if positions > self._context:
            raise TooLong(
                f"The prompt is too long for this bundle's context of {self._context:,} positions.",
                "Shorten it, or export with a larger --context.",
            )

    def _opened(self, kind: str, source: Any, medium: Medium, detail: Detail) -> tuple[Attachment, int]:
        """An attachment, and the positions that it takes at the least."""
        if audio := medium.audio:
            clip = read_audio(source, audio.sample_rate, audio.max_seconds)
            units = len(clip) / (audio.sample_rate * audio.unit_seconds)
            return clip, int((math.ceil(units) if medium.variable_axis is None else units) * medium.tokens_per_unit)
        if kind == "video":
            frames = source if isinstance(source, Frames) else self._frames(source, medium)
            return frames, medium.video_tokens(len(frames.pixels), *frames.pixels.shape[2:])
        picture = self._adapter.fitted(read_image(source), medium)
        return picture, self._adapter.picture_tokens(picture, medium) if detail == "high" else 1

    def _frames(self, source: Any, medium: Medium) -> Frames:
        assert medium.video is not None
        footage = Footage(source, medium.video.max_seconds)
        metadata = {"total_num_frames": footage.count, "fps": footage.rate, "duration": footage.seconds}
        indices, frames = self._adapter.frame_indices(metadata), []
        can_trim = medium.video.sampling["per_second"] is not None
        for frame in footage.frames(indices):
            frames.append(self._adapter.resized_frame(frame, len(indices)))
            positions = medium.video_tokens(len(indices), *frames[0].shape[1:])
            if positions > self._context:
                raise TooLong(
                    f"The {len(indices)} frames of {footage.name} take {positions:,} positions, "
                    f"and this bundle's context is {self._context:,}.",
                    "Trim it, or export with a larger --context." if can_trim else "Export with a larger --context.",
                )
        return Frames(torch.stack(frames), metadata | {"frames_indices": indices})


@contextlib.contextmanager
def processor_blamed() -> Iterator[None]:
    try:
        yield
    except EtkitError:
        raise
    except Exception as error:  # templates and processors raise whatever they like
        raise UsageError(
            f"The model's processor rejects this prompt: {first_line(error)}.", "Change the prompt or its media."
        ) from error
