"""Gemma 3 with vision: the tokens of one picture all see each other."""

from typing import Any

import torch
from torch import Tensor

from etkit.capture.families.vision import Vision
from etkit.capture.step import Step
from etkit.spec.media import Medium


class Gemma3(Vision):
    extra_channels = 1  # how many of the picture's tokens come after this one

    def pictures(self) -> Medium:
        size, tokens = self.processor.image_processor.size, self.model.config.mm_tokens_per_image
        return self.tiles(size["height"], size["width"], tokens, bidirectional=True)

    def encode(self, unit: Tensor) -> Tensor:
        embeddings = super().encode(unit)
        lookahead = torch.arange(embeddings.shape[1]).flip(0).to(embeddings.dtype)
        return torch.cat([embeddings, lookahead[None, :, None]], dim=-1)

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        step.lookahead = inputs[0, :, -1]
        return super().decode(step, inputs[..., :-1], **kwargs)


FAMILY = Gemma3
