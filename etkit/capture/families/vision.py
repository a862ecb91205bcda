"""What families with a vision encoder share."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from etkit.capture.families.base import Encoder, Function, Multimodal
from etkit.graph.ir import TensorType
from etkit.spec.media import Medium, Preparation, Stretch


def filter_of(settings: Any) -> str:
    """The name of the filter with which a processor resizes."""
    return Image.Resampling(int(settings.resample)).name.lower()


class Vision(Multimodal):
    """A family whose one encoder takes pictures."""

    def pictures(self) -> Medium:
        """What the encoder takes. `self.tiles` builds the answer."""
        raise NotImplementedError

    def encode(self, unit: Tensor) -> Tensor:
        """The embeddings [1, N, width + extra_channels] of one tile."""
        return self.model.get_image_features(unit, return_dict=True).pooler_output[0][None]

    def encoders(self, context: int) -> list[Encoder]:
        medium = self.pictures()
        bitmap = TensorType((*medium.unit_shape[2:], 3), torch.uint8)
        return [Encoder(medium, self.encode, Function(self.normalize, bitmap))]

    def normalize(self, pixels: Tensor) -> Tensor:
        """A tile's bytes [height, width, 3], as bitmaps have them, to the encoder's input."""
        return self.scaled(pixels).permute(2, 0, 1)[None]

    def scaled(self, pixels: Tensor) -> Tensor:
        """Bytes [..., 3] as the processor's floats."""
        settings = self.processor.image_processor
        scale = settings.rescale_factor if settings.do_rescale else 1.0
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)
        return (pixels.float() * scale - torch.tensor(mean)) / torch.tensor(std)

    def tiles(
        self, height: int, width: int, tokens: int, rule: Preparation | None = None, bidirectional: bool = False
    ) -> Medium:
        """`rule` says how an app gets from a picture to tiles. Without one, the picture is stretched to one tile."""
        return Medium(
            modality="image",
            input_name="pixel_values",
            placeholder_id=self.model.config.image_token_id,
            unit_shape=(1, 3, height, width),
            tokens_per_unit=tokens,
            bidirectional=bidirectional,
            preparation=rule or Stretch(rule="stretch", resample=self.resample),
        )

    @property
    def resample(self) -> str:
        return filter_of(self.processor.image_processor)

    @staticmethod
    def blank(height: int, width: int) -> Image.Image:
        """A picture with which to ask the processor what it does."""
        return Image.new("RGB", (width, height))
