"""From a processor's output to the decoder's input: token embeddings, with the encoder's at the placeholders."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etkit.bundle.manifest import Media
from etkit.errors import UsageError, require_type
from etkit.runtime.programs import Function

# Outputs of processors that the bundle's graphs work out for themselves, or that are only checked here.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_DERIVED = {"attention_mask", *_TOKEN_TYPES}
_ABOUT_MEDIA = {"pixel_attention_mask", "image_grid_thw", "input_features_mask", "num_crops"}


@dataclass
class Unit:
    """One input of the encoder, and the positions that its embeddings take."""

    data: Tensor
    positions: Tensor


@dataclass
class Prompt:
    input_ids: Tensor  # [S]
    units: list[Unit]

    def keys(self) -> list[Hashable]:
        """What stands at each position. Placeholders are told apart by their unit's content."""
        keys: list[Hashable] = list(self.input_ids.tolist())
        for unit in self.units:
            digest = hashlib.sha256(unit.data.contiguous().numpy().data).digest()
            for position in unit.positions.tolist():
                keys[position] = digest
        return keys

    def chunks(self, start: int, size: int, whole_units: bool) -> Iterator[slice]:
        """The prompt from `start` on, in runs of at most `size`."""
        while start < len(self.input_ids):
            stop = min(start + size, len(self.input_ids))
            stop = self.unit_start(stop) if whole_units else stop
            yield slice(start, stop)
            start = stop

    def unit_start(self, position: int) -> int:
        """`position`; or, where a cut there would divide a unit, that unit's start."""
        divided = (int(unit.positions[0]) for unit in self.units if unit.positions[0] < position <= unit.positions[-1])
        return next(divided, position)


def read_prompt(inputs: Mapping[str, Any], media: Media | None) -> Prompt:
    """Check a processor's output for one sequence, and match its media to its placeholders."""
    given = {name: value for name, value in inputs.items() if value is not None}
    if unknown := given.keys() - _DERIVED - {"input_ids"} - ({media.input_name, *_ABOUT_MEDIA} if media else set()):
        raise UsageError(
            f"This bundle doesn't take `{min(unknown)}`.", "Pass what its processor gives, and generation options."
        )
    require_type("input_ids", given.get("input_ids", []), Tensor | np.ndarray | list | tuple, "the tokenizer's ids")
    ids = torch.as_tensor(given.get("input_ids", [[]]))
    if ids.dim() != 2 or len(ids) != 1:
        raise UsageError(
            f"Batches are not supported: `input_ids` has shape {tuple(ids.shape)}.",
            "Pass one sequence, of shape [1, length].",
        )
    if not ids.numel():
        raise UsageError("The prompt is empty.", "Give some text.")
    if ids.is_floating_point():
        raise UsageError(f"`input_ids` can't be of type {ids.dtype}.", "Pass the tokenizer's ids.")
    if "attention_mask" in given and not torch.as_tensor(given["attention_mask"]).all():
        raise UsageError("Padding is not supported: `attention_mask` has zeros.", "Tokenize without padding.")
    ids = ids[0].to("cpu", torch.int64)
    _check_token_types(ids, given, media)
    return Prompt(ids, _units(ids, given, media) if media else [])


def _check_token_types(ids: Tensor, inputs: Mapping[str, Any], media: Media | None) -> None:
    """A bundle knows media by their placeholders. Types that say anything else would change transformers' result."""
    types = {name: torch.as_tensor(inputs[name]) for name in _TOKEN_TYPES if name in inputs}
    for name, given in types.items():
        if media is None or not torch.equal(given.flatten().cpu() != 0, ids == media.placeholder_id):
            remedy = "Pass them as the processor gives them." if media else "Pass `return_token_type_ids=False`."
            raise UsageError(f"These `{name}` are not supported: a bundle has no input for them.", remedy)
    if media and media.bidirectional and media.input_name in inputs and not types:
        raise UsageError(
            "`token_type_ids` are missing, and without them transformers reads a picture differently.",
            "Pass all that the processor gives.",
        )


def _units(ids: Tensor, inputs: Mapping[str, Any], media: Media) -> list[Unit]:
    data = _unit_data(inputs, media) if media.input_name in inputs else []
    counts = (
        inputs["input_features_mask"].sum(1).tolist()
        if "input_features_mask" in inputs
        else [media.tokens_per_unit] * len(data)
    )
    places = (ids == media.placeholder_id).nonzero()[:, 0]
    if len(places) != sum(counts):
        raise UsageError(
            f"The prompt has {len(places)} {media.modality} placeholders, and its media make {sum(counts)} embeddings.",
            "Build the inputs with the bundle's processor, and keep its placeholder token out of the text.",
        )
    return [Unit(*pair) for pair in zip(data, places.split(counts), strict=False)]


def _unit_data(inputs: Mapping[str, Any], media: Media) -> list[Tensor]:
    data, shape = torch.as_tensor(inputs[media.input_name]).to("cpu", torch.float32), media.unit_shape
    fixed = (
        "Resize it with the bundle's own processor." if media.modality == "image" else "Use the bundle's own processor."
    )
    if "pixel_attention_mask" in inputs and not inputs["pixel_attention_mask"].all():
        raise UsageError("Padded images are not supported: `pixel_attention_mask` has zeros.", fixed)
    if patches := media.patches:
        grid = [1, shape[2] // patches.size, shape[3] // patches.size]
        if any(found != grid for found in inputs["image_grid_thw"].tolist()):
            raise UsageError(
                f"This bundle takes images of {shape[3]}x{shape[2]} pixels only.",
                "Resize the image before the processor sees it.",
            )
        blocks = grid[1] // patches.merge, grid[2] // patches.merge, patches.merge, patches.merge
        data = data.reshape(-1, *blocks, 3, patches.frames, patches.size, patches.size)[..., 0, :, :]
        data = data.permute(0, 5, 1, 3, 6, 2, 4, 7).reshape(-1, *shape[1:])
    found = (1, *data.shape[1 - len(shape) :])
    if len(found) != len(shape) or any(
        a != b and not (axis == media.variable_axis and 0 < a < b)
        for axis, (a, b) in enumerate(zip(found, shape, strict=True))
    ):
        raise UsageError(
            f"`{media.input_name}` has units of shape {found}, and this bundle's encoder takes {shape}.", fixed
        )
    return list(data.reshape(-1, *found))


class Stitcher:
    """Embeds a prompt a chunk at a time, encoding each unit when its first position comes up."""

    def __init__(self, prompt: Prompt, programs: Mapping[str, Function], media: Media) -> None:
        self._prompt, self._programs, self._media = prompt, programs, media
        self._last: tuple[Unit, Tensor] | None = None

    def embed(self, chunk: slice) -> Tensor:
        ids = self._prompt.input_ids[chunk]
        # A placeholder's id may lie outside the table.
        embeddings = self._programs["token_embedding"](ids.masked_fill(ids == self._media.placeholder_id, 0)[None])
        for unit in self._prompt.units:
            inside = ((unit.positions >= chunk.start) & (unit.positions < chunk.stop)).nonzero()[:, 0]
            if len(inside):
                if self._last is None or self._last[0] is not unit:
                    self._last = unit, self._programs[self._media.method](unit.data)
                embeddings[0, unit.positions[inside] - chunk.start] = self._last[1][0, inside]
        return embeddings
