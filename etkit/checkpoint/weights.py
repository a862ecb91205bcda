"""Weights that stay where they are until an operator needs them, so that memory follows the largest tensor."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils._pytree import tree_map_only

Reader = Callable[[], Tensor]


class LazyWeight(Tensor):
    """A tensor that is read for each operator that uses it, in `dtype`, and then let go."""

    key: str
    stored: Reader  # gives the tensor in its stored type, as a view of its file where it has one

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, key: str, stored: Reader, shape: torch.Size, dtype: torch.dtype) -> "LazyWeight":
        with torch.inference_mode():  # as the tracer's tensors are: a view of one can't be the other
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        weight.key, weight.stored = key, stored
        return weight

    def read(self, rows: Any = ...) -> Tensor:
        return self.stored()[rows].to("cpu", self.dtype)

    def rows(self, rows: slice) -> "LazyWeight":
        shape = torch.Size((len(range(len(self))[rows]), *self.shape[1:]))
        return LazyWeight(self.key, lambda: self.stored()[rows], shape, self.dtype)

    def __repr__(self, **kwargs: Any) -> str:  # type: ignore[override]
        return f"LazyWeight({self.key}, {tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.embedding.default:
            return args[0].read(args[1])
        args, kwargs = tree_map_only(LazyWeight, LazyWeight.read, (args, kwargs or {}))
        return func(*args, **kwargs)


def safetensors_readers(folder: Path) -> dict[str, Reader]:
    """A reader for each tensor of a checkpoint, sharded or not; none if it isn't in safetensors files."""
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.is_file():
        files = [single]
    elif index.is_file():
        files = sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    else:
        return {}
    readers: dict[str, Reader] = {}
    for file in files:
        with safe_open(file, framework="pt") as tensors:
            readers.update({key: functools.partial(_read, file, key) for key in tensors.keys()})  # noqa: SIM118
    return readers


def _read(file: Path, key: str) -> Tensor:
    # Opened for each read: the pages of a file that stays mapped would count as resident until the export ends.
    with safe_open(file, framework="pt") as tensors:
        return tensors.get_tensor(key)
