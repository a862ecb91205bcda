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
    if unknown := given.keys() - known - {medium.input_name for medium in media}:
        raise UsageError(
            f"This bundle doesn't take `{min(unknown)}`.", "Pass what its processor gives, and generation options."
        )
    ids = _one_sequence(given)
    _check_token_types(ids, given, media)
    return Prompt(ids, [unit for medium in media for unit in _units(ids, given, medium, adapter)])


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


def _check_token_types(ids: Tensor, inputs: Mapping[str, Any], media: Sequence[Medium]) -> None:
    """A bundle knows media by their placeholders. Types that say anything else would change transformers' result."""
    types = {name: torch.as_tensor(inputs[name]) for name in TOKEN_TYPES if name in inputs}
    for name, given in types.items():
        if not media or not torch.equal(given.flatten().cpu() != 0, is_placeholder(ids, media)):
            remedy = "Pass them as the processor gives them." if media else "Pass `return_token_type_ids=False`."
            raise UsageError(f"These `{name}` are not supported: a bundle has no input for them.", remedy)
    if not types and any(medium.bidirectional and medium.input_name in inputs for medium in media):
        raise UsageError(
            "`token_type_ids` are missing, and without them transformers reads a picture differently.",
            "Pass all that the processor gives.",
        )


def _units(ids: Tensor, inputs: Mapping[str, Any], medium: Medium, adapter: Adapter) -> list[Unit]:
    data, counts = [], []
    if medium.input_name in inputs:
        data = _divided(adapter.unit_data(inputs, medium), medium)
        counts = adapter.unit_tokens(inputs, medium, len(data))
    places = (ids == medium.placeholder_id).nonzero()[:, 0]
    if len(places) != sum(counts):
        raise UsageError(
            f"The prompt has {len(places)} {medium.modality} placeholders, "
            f"and its media make {sum(counts)} embeddings.",
            "Build the inputs with the bundle's processor, and keep its placeholder token out of the text.",
        )
    return [Unit(medium, *pair) for pair in zip(data, places.split(counts), strict=False)]


def _divided(data: Tensor, medium: Medium) -> list[Tensor]:
    shape = medium.unit_shape
    found = (1, *data.shape[1 - len(shape) :])

    def fits(axis: int) -> bool:
        return 0 < found[axis] <= shape[axis] if axis == medium.variable_axis else found[axis] == shape[axis]

    if len(found) != len(shape) or not all(map(fits, range(len(shape)))):
        raise UsageError(
            f"`{medium.input_name}` has units of shape {found}, and this bundle's encoder takes {shape}.",
            "Use the bundle's own processor.",
        )
    return list(data.reshape(-1, *found))
