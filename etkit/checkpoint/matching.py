"""Match a checkpoint's tensors to its model's, and say what is wrong where they don't match."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from etkit.checkpoint.conversions import Conversion, recent_results
from etkit.checkpoint.parts import already_quantized
from etkit.errors import SAVE_AGAIN, EtkitError, first_line
from etkit.graph.lazy import Reader

_SAME_RUN = "config.json and the weights have to come from the same model."


def matched(model: Any, stored: Mapping[str, Reader], checkpoint: str) -> dict[str, Reader]:
    """A reader for each of the model's tensors."""
    transforms = get_model_conversion_mapping(model)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if transform not in converters]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    tensors = model.state_dict(keep_vars=True)
    readers, strays = {}, []
    conversions: dict[str, Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):  # experts are stacked in this order
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if name not in tensors and key in tensors:
            name, pattern = key, None
        if name not in tensors:
            strays.append(name)
        elif pattern:
            conversion = conversions.setdefault(name, Conversion(model, by_pattern[pattern], name))
            conversion.sources.append((key, pattern, stored[key]))
        else:
            _check_fit(key, stored[key](), tensors[name], checkpoint)
            readers[name] = stored[key]
    readers |= _converted(conversions.values(), tensors, checkpoint)
    _tie(readers, tensors)
    refuse_leftovers(model, tensors.keys() - readers.keys(), strays, checkpoint)
    return readers


def _converted(conversions: Iterable[Conversion], tensors: Mapping[str, Tensor], checkpoint: str) -> dict[str, Reader]:
    readers, read = {}, recent_results()
    for conversion in conversions:
        try:
            outlines = conversion.outlines()
        except (RuntimeError, ValueError) as error:
            cause = f"The parts of {conversion.name} in {checkpoint} don't fit together: {first_line(error)}."
            raise EtkitError(cause, SAVE_AGAIN) from error
        for name in outlines.keys() & tensors.keys():
            _check_fit(name, outlines[name], tensors[name], checkpoint)
            readers[name] = conversion.reader(name, read)
    return readers


def _check_fit(key: str, found: Tensor, wanted: Tensor, checkpoint: str) -> None:
    if wanted.is_floating_point() and not is_plain_float(found):
        raise already_quantized(checkpoint)
    if found.shape != wanted.shape:
        raise EtkitError(
            f"{key} of {checkpoint} has the shape {list(found.shape)}, and its config asks for {list(wanted.shape)}.",
            _SAME_RUN,
        )


def is_plain_float(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_floating_point() and tensor.itemsize > 1


def _tie(readers: dict[str, Reader], tensors: Mapping[str, Tensor]) -> None:
    """Weights that the config ties are one tensor, unless the files hold different values for them."""
    groups = collections.defaultdict(list)
    for name, tensor in tensors.items():
        groups[id(tensor)].append(name)
    for names in groups.values():
        present = [readers[name] for name in names if name in readers]
        for name in names if present else ():
            own = readers.get(name, present[0])
            if own is present[0] or torch.equal(own(), present[0]()):
                readers[name] = present[0]


def refuse_leftovers(model: Any, missing: Iterable[str], strays: Iterable[str], checkpoint: str) -> None:
    """A weight that the files lack would stay random. One in a layer that the model lacks would be dropped."""
    layers = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList))
    harmless = [r"_fake_quantizer\.", *(model._keys_to_ignore_on_load_unexpected or ())]
    weights = (name for name in strays if name.endswith((".weight", ".bias")))
    unread = sorted(name for name in weights if not re.search("|".join(harmless), name))
    lacking = min(missing, default=None)
    if lacking and any(".lora_" in name for name in unread):
        raise EtkitError(
            f"{checkpoint} holds an adapter's layers among its weights, such as {unread[0]}.",
            "Save the adapter with PEFT's `save_pretrained`, and export that folder.",
        )
    if lacking:
        instead = f", and has {unread[0]}, which matches nothing" if unread else ""
        raise EtkitError(f"{checkpoint} lacks the weight {lacking}{instead}.", f"Save the whole model. {_SAME_RUN}")
    for name in unread:
        if name.startswith(layers):
            raise EtkitError(f"{checkpoint} has the weight {name}, for which its config has no place.", _SAME_RUN)
