"""LFM2-VL: SigLIP 2 on a picture of any shape, after square tiles of a large one."""

from typing import Any

import torch
from torch import Tensor

from etkit.capture.families.native import Native, Patched
from etkit.spec.media import Fit, Grid


class Lfm2Vl(Native):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.patch, self.merge = self.model.config.vision_config.patch_size, self.model.config.downsample_factor

    @property
    def _tile_tokens(self) -> int:
        settings = self.processor.image_processor
        return (settings.tile_size // self.cell) ** 2 if settings.do_image_splitting else 0

    def usual_tokens(self, context: int) -> int:
        return max(self.processor.image_processor.max_image_tokens, self._tile_tokens)

    def limited(self, tokens: int) -> Fit:
        """Under a limit that a tile doesn't fit, every picture stays whole."""
        processor, settings, area = self.processor, self.processor.image_processor, self.cell**2
        if self.recipe.image_tokens or self.recipe.image_size:
            settings.max_image_tokens, settings.min_image_tokens = tokens, min(settings.min_image_tokens, tokens // 4)
            settings.do_image_splitting = 0 < self._tile_tokens <= tokens and not self.recipe.image_size
        least, most = settings.min_image_tokens * area, settings.max_image_tokens * area
        rule = self.fitting(settings, least, most, most)
        if settings.do_image_splitting and settings.max_tiles > 1:
            is_marked = processor.use_image_special_tokens
            rule["tiles"] = Grid(
                above_pixels=int(most * settings.max_pixels_tolerance),
                side=settings.tile_size,
                least=settings.min_tiles,
                most=settings.max_tiles,
                before_tile="<|img_row_{row}_col_{column}|>" * is_marked,
                before_thumbnail=processor.image_thumbnail_token * is_marked if settings.use_thumbnail else None,
            )
        return rule

    def encode_patches(self, picture: Patched) -> Tensor:
        tower = self.model.model.vision_tower
        hidden = tower.embeddings.patch_embedding(picture.pixels.transpose(1, 2).flatten(1))
        hidden = hidden + _resampled(tower.embeddings.position_embedding.weight, picture).to(hidden.dtype)
        hidden = tower.post_layernorm(tower.encoder(inputs_embeds=hidden[None]).last_hidden_state)
        by_cell = hidden.reshape(picture.cell_places.shape[0], self.merge, self.merge, hidden.shape[-1])
        return self.model.model.multi_modal_projector(by_cell).flatten(1)


def _resampled(table: Tensor, picture: Patched) -> Tensor:
    """The square table of positions, resized to the picture's grid with a triangle filter."""
    side = round(len(table) ** 0.5)
    scale = (torch.full((1, 2), float(side)) / picture.grid)[..., None]
    centres = (picture.places[..., None] + 0.5) * scale - 0.5
    weights = (1 - (torch.arange(side, dtype=torch.float32) - centres).abs() / scale.clamp(min=1)).clamp(min=0)
    down, across = (weights / weights.sum(-1, keepdim=True)).unbind(1)
    return (down[:, :, None] * across[:, None]).flatten(1) @ table.float()


FAMILY = Lfm2Vl
