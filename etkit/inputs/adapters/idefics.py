"""Idefics3 and SmolVLM cut a picture into tiles, and can pad them."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from etkit.errors import UsageError
from etkit.inputs.adapters.base import Adapter
from etkit.spec.media import Medium


class Idefics(Adapter):
    classes = ("Idefics3Processor", "SmolVLMProcessor")
    further_outputs = ("pixel_attention_mask",)
    one_unit_options: ClassVar[Mapping[str, Any]] = {"do_image_splitting": False}

    def count_tiles(self, pictures: Sequence[Image.Image]) -> int:
        if not self.processor.image_processor.do_image_splitting:
            return len(pictures)
        sizes = [(picture.height, picture.width) for picture in pictures]
        return sum(self.processor._get_num_multimodal_tokens(image_sizes=sizes).num_image_patches)

    def unit_data(self, inputs: Mapping[str, Any], medium: Medium) -> Tensor:
        if "pixel_attention_mask" in inputs and not inputs["pixel_attention_mask"].all():
            raise UsageError(
                "Padded images are not supported: `pixel_attention_mask` has zeros.",
                "Resize it with the bundle's own processor.",
            )
        return super().unit_data(inputs, medium)


ADAPTER = Idefics
