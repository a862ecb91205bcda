"""Weights that stay where they are until an operator needs them, so that memory follows the largest tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Reader = Callable[[], Tensor]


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
