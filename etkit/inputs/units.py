"""Check a processor's output, and divide its media into the units that their encoders take."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etkit.errors import UsageError, require_type
from etkit.inputs.adapters import Adapter
from etkit.inputs.stitching import Prompt, Unit, is_placeholder
from etkit.spec.media import Medium

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def read_prompt(inputs: Mapping[str, Any], media: Sequence[Medium], adapter: Adapter) -> Prompt:
    given = {name: value for name, value in inputs.items() if value is not None}
    known = {"input_ids", "attention_mask", *TOKEN_TYPES, *adapter.further_outputs}
    if unknown := given.keys() - known - {name for medium in media for name in medium.placeholders}:
        raise UsageError(
            f"This bundle doesn't take `{min(unknown)}`.", "Pass what its processor gives, and generation options."
        )
    ids = _one_sequence(given)
    _check_token_types(ids, given, media, adapter.takes_media)
    units = []
    for medium in media:
        for name in medium.placeholders:
            units += _units(ids, given, medium, name, adapter)
    return Prompt(ids, sorted(units, key=lambda unit: int(unit.positions[0])))


def _one_sequence(inputs: Mapping[str, Any]) -> Tensor:
    require_type("input_ids", inputs.get("input_ids", []), Tensor | np.ndarray | list | tuple, "the tokenizer's ids")
    ids = torch.as_tensor(inputs.get("input_ids", [[]]))
    if ids.dim() != 2 or len(ids) != 1:
        raise UsageError(
            f"Batches are not supported: `input_ids` has shape {tuple(ids.shape)}.",
            "Pass one sequence, of shape [1, length].",
        )
    if not ids.numel():
        raise UsageError("The prompt is empty.", "Give some text.")
    if ids.is_floating_point():
        raise UsageError(f"`input_ids` can't be of type {ids.dtype}.", "Pass the tokenizer's ids.")
    if "attention_mask" in inputs and not torch.as_tensor(inputs["attention_mask"]).all():
        raise UsageError("Padding is not supported: `attention_mask` has zeros.", "Tokenize without padding.")
    return ids[0].to("cpu", torch.int64)


def _check_token_types(ids: Tensor, inputs: Mapping[str, Any], media: Sequence[Medium], of_media: bool) -> None:
    """A bundle knows media by their placeholders. Types that say anything else would change transformers' result."""
    types = {name: torch.as_tensor(inputs[name]) for name in TOKEN_TYPES if name in inputs}
    for name, given in types.items():
        if not of_media or not torch.equal(given.flatten().cpu() != 0, is_placeholder(ids, media)):
            remedy = "Pass them as the processor gives them." if of_media else "Pass `return_token_type_ids=False`."
            raise UsageError(f"These `{name}` are not supported: a bundle has no input for them.", remedy)
    if not types and any(medium.bidirectional and medium.input_name in inputs for medium in media):
        raise UsageError(
            "`token_type_ids` are missing, and without them transformers reads a picture differently.",
            "Pass all that the processor gives.",
        )


def _units(ids: Tensor, inputs: Mapping[str, Any], medium: Medium, name: str, adapter: Adapter) -> list[Unit]:
    data, counts = [], []
    if name in inputs:
        data = adapter.unit_data(inputs, medium, name)
        for unit in data:
            _require_shape(unit, medium, name)
        counts = adapter.unit_tokens(inputs, medium, data)
    places = (ids == medium.placeholders[name]).nonzero()[:, 0]
    if len(places) != sum(counts):
        raise UsageError(
            f"The prompt has {len(places)} {medium.modality if name == medium.input_name else 'video'} placeholders, "
            f"and its media make {sum(counts)} embeddings.",
            "Build the inputs with the bundle's processor, and keep its placeholder token out of the text.",
        )
    return [Unit(medium, *pair) for pair in zip(data, places.split(counts), strict=False) if len(pair[1])]


def _require_shape(unit: Tensor, medium: Medium, name: str) -> None:
    found, shape = tuple(unit.shape), medium.unit_shape

    def fits(axis: int) -> bool:
        return 0 < found[axis] <= shape[axis] if axis == medium.variable_axis else found[axis] == shape[axis]

    if medium.audio and not unit.numel():
        raise UsageError("A sound is too short for this model to hear.", "Give a longer one.")
    if not all(map(fits, range(len(shape)))):
        raise UsageError(
            f"`{name}` has units of shape {found}, and this bundle's encoder takes {shape}.",
            "Use the bundle's own processor.",
        )
