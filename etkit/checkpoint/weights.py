"""Readers of a checkpoint's tensors, and how a model is given them as lazy weights."""

import functools
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from etkit.checkpoint.source import WRAPPERS
from etkit.errors import SAVE_AGAIN, EtkitError, first_line
from etkit.graph.lazy import LazyWeight, Reader

_SAVE_PRETRAINED = "Save the model with `save_pretrained`."


def file_readers(file: Path) -> dict[str, Reader]:
    """A reader for each tensor of a safetensors or pickled file, by its name without training's wrappers."""
    readers: dict[str, Reader]
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, framework="pt") as opened:
                readers = {key: functools.partial(_read, file, key) for key in opened.offset_keys()}
        else:
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            readers = {key: tensor.detach for key, tensor in tensors.items() if isinstance(tensor, Tensor)}
    except (SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, OSError) as error:
        file.open("rb").close()  # a file that can't be opened says why by itself
        if isinstance(error, pickle.UnpicklingError):
            raise EtkitError(f"{file} is damaged, or holds more than plain tensors.", _SAVE_PRETRAINED) from error
        raise EtkitError(f"{file} is damaged: {first_line(error)}.", SAVE_AGAIN) from error
    if not readers:
        raise EtkitError(f"{file} has no tensors at its top level, as a training loop's own file.", _SAVE_PRETRAINED)
    return {WRAPPERS.sub("", key): reader for key, reader in readers.items()}


def _read(file: Path, key: str) -> Tensor:
    # Opened for each read: the pages of a file that stays mapped would count as resident until the export ends.
    with safe_open(file, framework="pt") as tensors:
        return tensors.get_tensor(key)


def readers_of(model: torch.nn.Module) -> dict[str, Reader]:
    """A reader for each of a model's parameters. Tied ones have the same."""
    by_tensor = {
        id(weight): weight.stored if isinstance(weight, LazyWeight) else weight.detach for weight in model.parameters()
    }
    return {name: by_tensor[id(weight)] for name, weight in model.named_parameters(remove_duplicate=False)}


def attach(model: torch.nn.Module, readers: Mapping[str, Reader], dtype: torch.dtype) -> None:
    """Replace the named parameters by lazy ones, and fill the named buffers."""
    weights: dict[Reader, LazyWeight] = {}
    for name, reader in readers.items():
        path, _, attribute = name.rpartition(".")
        module: Any = model.get_submodule(path)
        tensor = getattr(module, attribute)
        kind = dtype if tensor.is_floating_point() else tensor.dtype
        if attribute in module._parameters:
            module._parameters[attribute] = weights.setdefault(reader, LazyWeight(name, reader, tensor.shape, kind))
        else:
            module._buffers[attribute] = reader().to(tensor.dtype, copy=True)
