"""A conversation's turns, and what a processor makes of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image
from torch import Tensor

from etkit.errors import UsageError
from etkit.spec.media import Kind

Detail = Literal["high", "low"]
Inputs = dict[str, Tensor]  # the keywords of transformers' generate(), as the processor names them
Source = tuple[Kind | Literal["text"], Any]  # a part of a message as the user gives it: a file, say


@dataclass
class Frames:
    """Those of a video that the model looks at."""

    pixels: Tensor  # bytes [count, 3, height, width], at the encoder's size
    metadata: dict[str, Any]  # the fields of transformers' VideoMetadata


Attachment = Image.Image | np.ndarray | Frames  # an array is mono samples at the model's rate
Part = Attachment | str


@dataclass
class Message:
    role: str
    text: str
    before: list[Part] = field(default_factory=list)  # media as `Prompter.read` gives them, and texts among them
    extra: dict[str, Any] = field(default_factory=dict)  # for the template: `tool_calls`, say
    detail: Detail = "high"  # of its pictures

    @property
    def parts(self) -> list[Part]:
        return [*self.before, self.text] if self.text or not self.before else self.before

    @property
    def media(self) -> list[Attachment]:
        return [part for part in self.before if not isinstance(part, str)]


def kind_of(attachment: Attachment) -> Kind:
    if isinstance(attachment, Frames):
        return "video"
    return "image" if isinstance(attachment, Image.Image) else "audio"


def as_list(items: Any) -> list[Any]:
    """One text, file, picture or array is a list of one."""
    if items is None:
        return []
    is_one = isinstance(items, str | bytes) or getattr(items, "ndim", 0) == 1 or not isinstance(items, Iterable)
    return [items] if is_one else list(items)


def media_sources(images: Any = (), audio: Any = (), videos: Any = ()) -> list[Source]:
    given: dict[Kind, Any] = {"image": images, "audio": audio, "video": videos}
    return [(kind, source) for kind, sources in given.items() for source in as_list(sources)]


def content_sources(content: str | list[Any], folder: Path = Path()) -> list[Source]:
    """The parts of a message's `content`, in transformers' form. Paths start at `folder`."""
    return [_source(part, folder) for part in as_list(content)]


def refuse_options_in(content: str | list[Any]) -> None:
    for part in content if isinstance(content, list) else ():
        for key in part.keys() - {"type", "path", part.get("type")} if isinstance(part, dict) else ():
            if part[key] is not None:
                raise UsageError(f"`{key}` has no effect in a part of a message.", "Pass options to `send`.")


def _source(part: Any, folder: Path) -> Source:
    if isinstance(part, str):
        return "text", part
    kind: Any = part.get("type") if isinstance(part, dict) else None
    value = (part.get("path") or part.get(kind)) if kind in ("text", *get_args(Kind)) else None
    if value is None or (kind == "text" and not isinstance(value, str)):
        raise UsageError(
            "A part of the message is neither a text nor a picture, a sound or a video on this machine.",
            'Write {"type": "text", "text": ...}, or {"type": "image", "path": ...} with "audio" or "video" likewise.',
        )
    return kind, folder / Path(value).expanduser() if kind != "text" and isinstance(value, str) else value
