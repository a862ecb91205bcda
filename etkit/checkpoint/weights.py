"""Weights that stay where they are until an operator needs them, so that memory follows the largest tensor."""

import functools
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.utils._pytree import tree_map_only

from etkit.checkpoint.source import WRAPPERS
from etkit.errors import SAVE_AGAIN, EtkitError, first_line

Reader = Callable[[], Tensor]

_SAVE_PRETRAINED = "Save the model with `save_pretrained`."


class LazyWeight(Tensor):
    """A tensor that is read for each operator that uses it, in `dtype`, and then let go."""

    key: str
    stored: Reader  # gives the tensor in its stored type, as a view of its file where it has one

    _is_param = True  # it passes for a torch.nn.Parameter
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, key: str, stored: Reader, shape: torch.Size, dtype: torch.dtype) -> "LazyWeight":
        with torch.inference_mode():  # as the tracer's tensors are: a view of one can't be the other
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        weight.key, weight.stored = key, stored
        return weight

    def read(self, rows: Any = ...) -> Tensor:
        return self.stored()[rows].to("cpu", self.dtype)

    def __deepcopy__(self, memo: Any) -> Tensor:
        """A copy is an ordinary parameter in float32, which may be changed."""
        dtype = torch.float32 if self.is_floating_point() else self.dtype
        return torch.nn.Parameter(self.stored().to("cpu", dtype, copy=True), requires_grad=False)

    def __repr__(self, **kwargs: Any) -> str:  # type: ignore[override]
        return f"LazyWeight({self.key}, {tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.embedding.default:
            return args[0].read(args[1])
        if func._schema.is_mutable and isinstance(args[0], LazyWeight):
            raise RuntimeError(f"{args[0].key} can't be changed in place")
        args, kwargs = tree_map_only(LazyWeight, LazyWeight.read, (args, kwargs or {}))
        return func(*args, **kwargs)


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
        is_pickle = isinstance(error, pickle.UnpicklingError)
        if is_pickle:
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
