"""Gemma 4 scales each picture to a budget of tokens, and pads pictures and clips to the longest."""

from collections.abc import Mapping
from typing import Any

from PIL import Image
from torch import Tensor

from etkit.inputs.adapters.base import KEEP_SIZES, on_pixels
from etkit.inputs.adapters.patches import Patches, from_rows, needed
from etkit.inputs.messages import Detail
from etkit.spec.media import Medium

_FRAMES_PER_TOKEN = 4


class Gemma4(Patches):
    classes = ("Gemma4Processor",)
    further_outputs = ("image_position_ids", "video_position_ids", "num_frames_per_video", "input_features_mask")
    resized_keywords = KEEP_SIZES

    def resized(self, picture: Image.Image, medium: Medium, detail: Detail) -> Image.Image:
        rule = medium.preparation
        if rule is None or rule["rule"] != "fill":
            return picture
        area = rule["low_pixels" if detail == "low" else "max_pixels"]
        return on_pixels(picture, lambda pixels: _filling(self.processor.image_processor, pixels, area))

    def frame_indices(self, metadata: Mapping[str, Any], **options: Any) -> list[int]:
        """The processor refuses a video that has fewer frames than it wants."""
        count = min(self.processor.video_processor.num_frames, metadata["total_num_frames"])
        return super().frame_indices(metadata, num_frames=count)

    def resized_frame(self, frame: Tensor, count: int) -> Tensor:
        settings = self.processor.video_processor
        cell = settings.patch_size * settings.pooling_kernel_size
        return _filling(settings, frame, settings.max_soft_tokens * cell**2)

    def pictures(self, inputs: Mapping[str, Any], name: str) -> list[Tensor]:
        places = needed(inputs, "image_position_ids" if name == "pixel_values" else "video_position_ids")
        grids, side = (places.amax(1) + 1).tolist(), self.processor.image_processor.patch_size
        pairs = zip(needed(inputs, name), grids, strict=True)
        return [from_rows(patches, rows, columns, side) for patches, (columns, rows) in pairs]

    def unit_data(self, inputs: Mapping[str, Any], medium: Medium, name: str) -> list[Tensor]:
        if not medium.audio:
            return super().unit_data(inputs, medium, name)
        pairs = zip(needed(inputs, name), needed(inputs, "input_features_mask"), strict=True)
        return [features[None, : int(mask.sum())].float() for features, mask in pairs]

    def unit_tokens(self, inputs: Mapping[str, Any], medium: Medium, units: list[Tensor]) -> list[int]:
        if not medium.audio:
            return super().unit_tokens(inputs, medium, units)
        return [-(-unit.shape[1] // _FRAMES_PER_TOKEN) for unit in units]


def _filling(settings: Any, pixels: Tensor, area: int) -> Tensor:
    side = settings.patch_size
    return settings.aspect_ratio_preserving_resize(
        pixels, side, area // side**2, settings.pooling_kernel_size, settings.resample
    )


ADAPTER = Gemma4
