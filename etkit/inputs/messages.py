"""A conversation's turns, and what a processor makes of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from etkit.spec.media import Modality

Attachment = Image.Image | np.ndarray  # a picture, or mono samples at the model's rate
Inputs = dict[str, Tensor]  # the keywords of transformers' generate(), as the processor names them


@dataclass
class Message:
    role: str
    text: str
    media: list[Attachment] = field(default_factory=list)  # as `Prompter.read` gives them
    extra: dict[str, Any] = field(default_factory=dict)  # for the template: `tool_calls`, say


def modality_of(attachment: Attachment) -> Modality:
    return "image" if isinstance(attachment, Image.Image) else "audio"


def as_list(items: Any) -> list[Any]:
    """One text, file, picture or array is a list of one."""
    if items is None:
        return []
    is_one = isinstance(items, str | bytes) or getattr(items, "ndim", 0) == 1 or not isinstance(items, Iterable)
    return [items] if is_one else list(items)
