"""Qwen's vision processors choose a resolution for each picture, and hand out its patches as rows."""

from collections.abc import Mapping
from typing import Any

from PIL import Image
from torch import Tensor

from etkit.errors import UsageError
from etkit.inputs.adapters.base import Adapter
from etkit.spec.media import Medium


class QwenVL(Adapter):
    classes = ("Qwen3VLProcessor",)
    further_outputs = ("image_grid_thw",)

    def fitted(self, picture: Image.Image, medium: Medium) -> Image.Image:
        height, width = medium.unit_shape[2:]
        return picture.resize((width, height), int(self.processor.image_processor.resample))

    def unit_data(self, inputs: Mapping[str, Any], medium: Medium) -> Tensor:
        """The patches, put together to pictures again."""
        settings, (height, width) = self.processor.image_processor, medium.unit_shape[2:]
        size, merge = settings.patch_size, settings.merge_size
        rows, columns = height // size, width // size
        if "image_grid_thw" not in inputs:
            raise UsageError("`image_grid_thw` is missing.", "Pass all that the processor gives.")
        if any(grid != [1, rows, columns] for grid in inputs["image_grid_thw"].tolist()):
            raise UsageError(
                f"This bundle takes images of {width}x{height} pixels only.",
                "Resize the image before the processor sees it.",
            )
        blocks = rows // merge, columns // merge, merge, merge
        patches = super().unit_data(inputs, medium).reshape(-1, *blocks, 3, settings.temporal_patch_size, size, size)
        first_frame = patches[..., 0, :, :]
        return first_frame.permute(0, 5, 1, 3, 6, 2, 4, 7).reshape(-1, 3, height, width)


ADAPTER = QwenVL
