"""Idefics3 and SmolVLM cut a picture into tiles, and can pad them. A video's frames are tiles too."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from etkit.errors import UsageError
from etkit.inputs.adapters.base import KEEP_SIZES, Adapter, ChatOptions, on_pixels, size_of
from etkit.inputs.messages import Attachment, Detail, Frames, Inputs, Message, kind_of
from etkit.spec.media import Medium


class Idefics(Adapter):
    classes = ("Idefics3Processor", "SmolVLMProcessor")
    further_outputs = ("pixel_attention_mask",)
    resized_keywords = KEEP_SIZES

    def picture_tokens(self, picture: Image.Image, medium: Medium) -> int:
        if not self.processor.image_processor.do_image_splitting:
            return medium.tokens_per_unit
        counts = self.processor._get_num_multimodal_tokens(image_sizes=[(picture.height, picture.width)])
        return counts.num_image_patches[0] * medium.tokens_per_unit

    def resized(self, picture: Image.Image, medium: Medium, detail: Detail) -> Image.Image:
        settings, side = self.processor.image_processor, medium.unit_shape[2]

        def resize(pixels: Tensor) -> Tensor:
            pixels = settings.resize(pixels, size_of(longest_edge=settings.size["longest_edge"]), settings.resample)
            tile = size_of(height=side, width=side)
            return settings.resize(pixels, tile, settings.resample) if detail == "low" else pixels

        return on_pixels(picture, resize)

    def resized_frame(self, frame: Tensor, count: int) -> Tensor:
        settings = self.processor.video_processor
        return settings.resize(frame, size_of(longest_edge=settings.size["longest_edge"]), settings.resample)

    def chat(self, messages: Sequence[Message], options: ChatOptions) -> Inputs:
        media = [attachment for message in messages for attachment in message.media]
        return self._with_all_tiles(super().chat(messages, options), media, options.keywords)

    def raw(self, text: str, media: Sequence[Attachment], keywords: Mapping[str, Any]) -> Inputs:
        return self._with_all_tiles(super().raw(text, media, keywords), media, keywords)

    def _with_all_tiles(self, inputs: Inputs, media: Sequence[Attachment], keywords: Mapping[str, Any]) -> Inputs:
        """The processor gives pictures and frames one name, and so keeps only the frames of a prompt with both."""
        if len(set(map(kind_of, media))) < 2:
            return inputs

        def tiles(attachment: Attachment) -> Tensor:
            if isinstance(attachment, Frames):
                options = {"do_resize": False, "do_sample_frames": False}
                return self.processor.video_processor(attachment.pixels, return_tensors="pt", **options).pixel_values
            options = keywords.get("images_kwargs", {})
            return self.processor.image_processor(attachment, return_tensors="pt", **options).pixel_values

        del inputs["pixel_attention_mask"]
        return inputs | {"pixel_values": torch.cat([*map(tiles, media)], dim=1)}

    def unit_data(self, inputs: Mapping[str, Any], medium: Medium, name: str) -> list[Tensor]:
        if "pixel_attention_mask" in inputs and not inputs["pixel_attention_mask"].all():
            raise UsageError(
                "Padded images are not supported: `pixel_attention_mask` has zeros.",
                "Resize it with the bundle's own processor.",
            )
        # A shorter video is padded with frames of zeros, which the model leaves out.
        return [tile for tile in super().unit_data(inputs, medium, name) if tile.any()]


ADAPTER = Idefics
