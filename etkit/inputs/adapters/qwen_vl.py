"""Qwen's vision processors keep a picture's size where they can, and take a video's frames in pairs."""

from collections.abc import Mapping
from typing import Any

from PIL import Image
from torch import Tensor

from etkit.inputs.adapters.base import KEEP_SIZES, on_pixels, size_of
from etkit.inputs.adapters.patches import Patches, needed
from etkit.inputs.messages import Detail
from etkit.spec.media import Medium


class QwenVL(Patches):
    classes = ("Qwen3VLProcessor",)
    further_outputs = ("image_grid_thw", "video_grid_thw")
    resized_keywords = KEEP_SIZES

    def resized(self, picture: Image.Image, medium: Medium, detail: Detail) -> Image.Image:
        if not medium.cell:
            return picture
        settings, rule = self.processor.image_processor, medium.preparation
        assert rule is not None and rule["rule"] == "fit"
        size = size_of(
            shortest_edge=rule["min_pixels"], longest_edge=rule["low_pixels" if detail == "low" else "max_pixels"]
        )
        return on_pixels(picture, lambda pixels: settings.resize(pixels, size, settings.resample, medium.cell))

    def resized_frame(self, frame: Tensor, count: int) -> Tensor:
        from transformers.image_processing_backends import TorchvisionBackend
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        settings = self.processor.video_processor
        cell, least, most = settings.patch_size * settings.merge_size, *_pixel_range(settings)
        most = count * max(min(settings.max_video_tokens * cell**2, most // count), int(least * 1.05))
        height, width = smart_resize(count, *frame.shape[1:], settings.temporal_patch_size, cell, least, most)
        return TorchvisionBackend.resize(settings, frame, size_of(height=height, width=width), settings.resample)

    def pictures(self, inputs: Mapping[str, Any], name: str) -> list[Tensor]:
        settings = self.processor.image_processor
        side, merge, frames = settings.patch_size, settings.merge_size, settings.temporal_patch_size
        grids = needed(inputs, "image_grid_thw" if name == "pixel_values" else "video_grid_thw")
        pictures: list[Tensor] = []
        for patches, (count, rows, columns) in zip(
            needed(inputs, name).float().split(grids.prod(1).tolist()), grids.tolist(), strict=True
        ):
            blocks = patches.reshape(count, rows // merge, columns // merge, merge, merge, 3, frames, side, side)
            pictures += blocks.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(count, frames, 3, rows * side, -1).unbind()
        return pictures


def _pixel_range(settings: Any) -> tuple[int, int]:
    return settings.size["shortest_edge"], settings.size["longest_edge"]


ADAPTER = QwenVL
