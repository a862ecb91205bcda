"""LFM2-VL keeps a small picture whole, and cuts a large one into tiles and a thumbnail."""

from collections.abc import Mapping
from typing import Any

from PIL import Image
from torch import Tensor

from etkit.inputs.adapters.base import on_pixels, size_of
from etkit.inputs.adapters.patches import Patches, from_rows, needed
from etkit.inputs.messages import Detail
from etkit.spec.media import Medium


class Lfm2Vl(Patches):
    classes = ("Lfm2VlProcessor",)
    further_outputs = ("pixel_attention_mask", "spatial_shapes")

    def resized(self, picture: Image.Image, medium: Medium, detail: Detail) -> Image.Image:
        if detail == "high":
            return picture
        settings = self.processor.image_processor
        limits = settings.min_image_tokens, settings.max_image_tokens
        width, height = settings.smart_resize(
            picture.height, picture.width, settings.downsample_factor, *limits, settings.encoder_patch_size
        )
        size = size_of(height=height, width=width)
        return on_pixels(picture, lambda pixels: settings.resize(pixels, size, settings.resample))

    def pictures(self, inputs: Mapping[str, Any], name: str) -> list[Tensor]:
        side = self.processor.image_processor.encoder_patch_size
        pairs = zip(needed(inputs, name), needed(inputs, "spatial_shapes").tolist(), strict=True)
        return [from_rows(patches, rows, columns, side) for patches, (rows, columns) in pairs]


ADAPTER = Lfm2Vl
