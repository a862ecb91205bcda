"""What families with a vision encoder share."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from etkit.bundle.manifest import Media
from etkit.families.base import Function, Multimodal


class Vision(Multimodal):
    modality = "image"

    @staticmethod
    def blank(height: int, width: int) -> Image.Image:
        """A picture with which to ask the processor what it does."""
        return Image.new("RGB", (width, height))

    def image_media(self, height: int, width: int, tokens: int, rule: dict[str, Any], **options: Any) -> Media:
        """`rule` says how an app gets from a picture to tiles: see docs/apps.md."""
        resample = Image.Resampling(int(self.processor.image_processor.resample)).name.lower()
        return Media(
            modality="image",
            input_name="pixel_values",
            placeholder_id=self.model.config.image_token_id,
            unit_shape=(1, 3, height, width),
            tokens_per_unit=tokens,
            preparation=rule | {"resample": resample},
            **options,
        )

    def encode(self, unit: Tensor) -> Tensor:
        return self.model.get_image_features(unit, return_dict=True).pooler_output[0][None]

    def preprocessor(self, media: Media) -> Function:
        settings = self.processor.image_processor
        scale = settings.rescale_factor if settings.do_rescale else 1.0
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)

        def normalize(pixels: Tensor) -> Tensor:  # [height, width, 3] bytes, as bitmaps have them
            return ((pixels.float() * scale - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)[None]

        return Function(normalize, (*media.unit_shape[2:], 3), torch.uint8)
