"""What families share whose vision encoder takes pictures of any shape. See etkit/inputs/cells.py."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from etkit.capture.families.base import Encoder, Function
from etkit.capture.families.vision import Vision, filter_of
from etkit.errors import UsageError
from etkit.graph.dims import LENGTH
from etkit.graph.ir import TensorType
from etkit.inputs import adapters, cells
from etkit.inputs.adapters.patches import Patches
from etkit.spec.media import Fit, Medium, Preparation, Video

_NARROWEST = 200  # the ratio of sides past which processors refuse a picture


@dataclass
class Patched:
    """A picture as an encoder's first layer takes it. The patches of one cell follow each other."""

    pixels: Tensor  # [patches, 3 * frames, pixels of one]
    places: Tensor  # [patches, 2]: row and column
    cell_places: Tensor  # [cells, 2]

    @property
    def grid(self) -> Tensor:
        """The numbers of rows and columns of patches, [1, 2]."""
        return self.places[-1:] + 1


class Native(Vision):
    recipe_keys = frozenset({"image_size", "image_tokens"})
    patch: int  # the side of a patch, in pixels
    merge: int  # the side of a cell, in patches
    frames = 1  # in one unit

    def usual_tokens(self, context: int) -> int:
        """The default of `image_tokens`."""
        raise NotImplementedError

    def limited(self, tokens: int) -> Preparation:
        """Hold the processor's pictures to `tokens`, and return its rule."""
        raise NotImplementedError

    def video(self, tokens: int, context: int) -> Video | None:
        """As `limited`, if the model takes videos."""
        return None

    def limit_for(self, tokens: int) -> int:
        """A limit under which the processor may keep a picture of `tokens` as it is."""
        return tokens

    def encode_patches(self, picture: Patched) -> Tensor:
        """The embeddings [cells, width + extra_channels]."""
        raise NotImplementedError

    @property
    def cell(self) -> int:
        return self.patch * self.merge

    def fitting(self, settings: Any, least: int, most: int, low: int) -> Fit:
        """The rule of a processor that keeps a picture's size, from `least` to `most` pixels."""
        ratio = min(_NARROWEST, most // self.cell**2)  # at which one row of cells fills the limit
        return Fit(
            rule="fit", resample=filter_of(settings), min_pixels=least, max_pixels=most, low_pixels=low, max_ratio=ratio
        )

    def encoders(self, context: int) -> list[Encoder]:
        if self.recipe.image_size:
            self.recipe.set_aside("image_tokens", "`image_size` gives every picture one size")
            height, width = self.recipe.image_size
            self.limited(self.limit_for(height * width // self.cell**2))
            return super().encoders(context)
        tokens = self.recipe.image_tokens or self.usual_tokens(context)
        medium = Medium(
            modality="image",
            input_name="pixel_values",
            placeholder_id=self.model.config.image_token_id,
            unit_shape=cells.unit_shape(tokens, self.cell, self.frames),
            variable_axis=2,
            tokens_per_unit=tokens,
            cell=self.cell,
            preparation=self.limited(tokens),
            video=self.video(tokens, context),
        )
        bitmaps = TensorType((self.frames, LENGTH, self.cell**2 * 3), torch.uint8)
        unit_of = Function(self._unit_of, bitmaps, {LENGTH: range(1, tokens + 1)}, (TensorType((1,), torch.int64),))
        return [Encoder(medium, self._encode_unit, unit_of)]

    def pictures(self) -> Medium:
        """The medium of one `image_size`."""
        assert self.recipe.image_size is not None
        size, adapter = self.recipe.image_size, adapters.find(self.processor)(self.processor)
        assert isinstance(adapter, Patches)
        inputs = self.processor.image_processor(self.blank(*size), return_tensors="pt")
        height, width = adapter.pictures(inputs, "pixel_values")[-1].shape[2:]
        if (height, width) != size:
            raise UsageError(
                f"This model's processor doesn't keep an image_size of {list(size)}.",
                f"It scales that to [{height}, {width}]: try that size.",
            )
        return self.tiles(height, width, height * width // self.cell**2)

    def encode(self, unit: Tensor) -> Tensor:
        """Of a plain picture of one `image_size`."""
        places = cells.grid_places(unit.shape[2] // self.cell, unit.shape[3] // self.cell)
        return self._encode_cells(cells.cut(torch.cat([unit] * self.frames), self.cell), places)

    def _encode_unit(self, unit: Tensor) -> Tensor:
        return self._encode_cells(unit[0, :, :, : -cells.PLACE], unit[0, 0, :, -cells.PLACE :].float())

    def _encode_cells(self, pixels: Tensor, cell_places: Tensor) -> Tensor:
        count, planes, merge, patch = pixels.shape[1], 3 * self.frames, self.merge, self.patch
        blocks = pixels.transpose(0, 1).reshape(count, planes, merge, patch, merge, patch).permute(0, 2, 4, 1, 3, 5)
        places = cell_places[:, None] * merge + cells.grid_places(merge, merge)
        patched = Patched(blocks.reshape(count * merge**2, planes, patch**2), places.flatten(0, 1), cell_places)
        return self.encode_patches(patched)[None]

    def _unit_of(self, bitmaps: Tensor, columns: Tensor) -> Tensor:
        """An app's bitmaps, whose bytes are in their usual order whatever the shape says, and their width in cells."""
        count, side, width = bitmaps.shape[1], self.cell, columns.float()
        number = torch.arange(count, dtype=torch.float32)[:, None]
        row = ((number + 0.5) / width).floor()
        column = number - row * width
        lines = ((row * side + torch.arange(side, dtype=torch.float32)) * width + column).long().flatten()
        by_cell = bitmaps.reshape(self.frames, count * side, side * 3).index_select(1, lines)
        pixels = self.scaled(by_cell.reshape(self.frames, count, side * side, 3)).permute(3, 1, 0, 2)
        return cells.with_places(pixels.flatten(2), torch.cat([row, column], dim=1))
