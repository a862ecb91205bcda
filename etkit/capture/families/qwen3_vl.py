"""Qwen3-VL, at one resolution: positions on three axes, and further features for the first layers."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from etkit.capture.attention import Step
from etkit.capture.families.vision import Vision
from etkit.errors import UsageError
from etkit.spec.media import Medium

_DEFAULT_SIZE = (448, 448)
# For each token: its time, row and column less its index in the picture; and, on a picture's last token, by how
# much all later positions move, since a picture takes only as many as its longer side.
_POSITION_CHANNELS = 4


class Qwen3VL(Vision):
    recipe_keys = frozenset({"image_size"})

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        vision = self.model.config.vision_config
        self.size = self.recipe.image_size or _DEFAULT_SIZE
        self.patch, self.merge, self.frames = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        self.grid = [1, *(side // self.patch for side in self.size)]
        self.extra_channels = len(vision.deepstack_visual_indexes) * vision.out_hidden_size + _POSITION_CHANNELS

    def pictures(self) -> Medium:
        grid = self.processor.image_processor(self.blank(*self.size), return_tensors="pt")["image_grid_thw"][0].tolist()
        height, width = (count * self.patch for count in grid[1:])
        if (height, width) != self.size:
            raise UsageError(
                f"This model's processor doesn't keep an image_size of {list(self.size)}.",
                f"The nearest is [{height}, {width}].",
            )
        return self.tiles(height, width, grid[1] * grid[2] // self.merge**2)

    def encode(self, unit: Tensor) -> Tensor:
        size, merge = self.patch, self.merge
        rows, columns = self.grid[1] // merge, self.grid[2] // merge
        blocks = unit.reshape(3, rows, merge * size, columns, merge * size).permute(1, 3, 0, 2, 4)
        patches = blocks.reshape(-1, 3, merge, size, merge, size).permute(0, 2, 4, 1, 3, 5).reshape(-1, 3, size * size)
        output = self.model.model.visual(torch.cat([patches] * self.frames, -1).flatten(1), torch.tensor([self.grid]))
        index = torch.arange(rows * columns)
        shift = (index == index[-1]) * (max(rows, columns) - len(index))
        offsets = torch.stack([-index, index // columns - index, index % columns - index, shift], dim=1)
        return torch.cat([output.pooler_output, *output.deepstack_features, offsets.to(unit.dtype)], dim=-1)[None]

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        embeddings, *features = inputs[..., :-_POSITION_CHANNELS].split(
            self.model.config.text_config.hidden_size, dim=-1
        )
        offsets, shift = inputs[0, :, -_POSITION_CHANNELS:-1].float(), inputs[0, :, -1].float()
        moved = step.recall("position_shift", (1,), torch.float32) + shift.cumsum(0)
        step.keep("position_shift", moved[-1:])
        positions = (offsets.T + (step.position.float() + moved - shift)).long()

        def add(extra: Tensor, module: torch.nn.Module, args: Any, hidden_states: Tensor) -> Tensor:
            return hidden_states + extra

        with contextlib.ExitStack() as hooks:
            for layer, extra in zip(self.model.get_decoder().layers, features, strict=False):
                hooks.enter_context(layer.register_forward_hook(functools.partial(add, extra)))
            return super().decode(step, embeddings, position_ids=positions[:, None], **kwargs)


FAMILY = Qwen3VL
