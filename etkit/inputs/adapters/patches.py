"""What processors share that choose a size for each picture, and hand out its patches as rows."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from etkit.errors import UsageError
from etkit.inputs import cells
from etkit.inputs.adapters.base import Adapter
from etkit.spec.media import Medium


class Patches(Adapter):
    def pictures(self, inputs: Mapping[str, Any], name: str) -> list[Tensor]:
        """The patches under `name`, put together again: [frames, 3, height, width] for each unit."""
        raise NotImplementedError

    def fitted(self, picture: Image.Image, medium: Medium) -> Image.Image:
        """A picture that is too narrow for the processor, or for the limit, is widened."""
        height, width = medium.unit_shape[2:]
        if medium.cell:
            rule = medium.preparation
            least = math.ceil(max(picture.size) / rule["max_ratio"]) if rule and rule["rule"] == "fit" else 0
            width, height = (max(side, least) for side in picture.size)
        return picture.resize((width, height), int(self.processor.image_processor.resample))

    def picture_tokens(self, picture: Image.Image, medium: Medium) -> int:
        sizes = [(picture.height, picture.width)]
        return self.processor._get_num_multimodal_tokens(image_sizes=sizes).num_image_tokens[0]

    def unit_data(self, inputs: Mapping[str, Any], medium: Medium, name: str) -> list[Tensor]:
        return [_unit(frames, medium) for frames in self.pictures(inputs, name)]

    def unit_tokens(self, inputs: Mapping[str, Any], medium: Medium, units: list[Tensor]) -> list[int]:
        return [unit.shape[2] if medium.cell else medium.tokens_per_unit for unit in units]


def needed(inputs: Mapping[str, Any], name: str) -> Tensor:
    if name not in inputs:
        raise UsageError(f"`{name}` is missing.", "Pass all that the processor gives.")
    return torch.as_tensor(inputs[name]).cpu()


def from_rows(patches: Tensor, rows: int, columns: int, side: int) -> Tensor:
    """The picture [1, 3, height, width] of padded patches in reading order, which hold a pixel's colours together."""
    grid = patches[: rows * columns].float().reshape(rows, columns, side, side, 3)
    return grid.permute(4, 0, 2, 1, 3).reshape(1, 3, rows * side, columns * side)


def _unit(frames: Tensor, medium: Medium) -> Tensor:
    height, width = frames.shape[2:]
    if not medium.cell:
        if (height, width) != medium.unit_shape[2:]:
            raise UsageError(
                f"This bundle takes images of {medium.unit_shape[3]}x{medium.unit_shape[2]} pixels only.",
                "Resize the image before the processor sees it.",
            )
        return frames[:1]
    tokens = height * width // medium.cell**2
    if tokens > medium.tokens_per_unit:
        raise UsageError(
            f"At the {width}x{height} pixels that the processor gave it, a picture takes {tokens:,} positions, "
            f"and this bundle's limit is {medium.tokens_per_unit:,}.",
            "Pass the picture to `send`, use the bundle's processor, or export with more `image_tokens`.",
        )
    return cells.as_unit(frames, medium.cell)
