"""Fake tensors, and the types of operators' results by PyTorch's rules for them.

Both are slow with symbolic sizes, and every layer asks the same again. So each answer is kept.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from etkit.errors import UnsupportedError
from etkit.graph import dims
from etkit.graph.ir import Node, TensorType, mapped
from etkit.graph.sizes import Sizes

_CPU = torch.device("cpu")


class Fakes:
    """Its methods take arguments in the graph's terms: nodes and dims."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True, static_shapes=True)
        self._mode.cache_enabled = False  # its own cache costs more than the rules
        self._known: dict[Hashable, Any] = {}

    def empty(self, node: Node) -> Tensor:
        def without_data() -> Tensor:
            return torch.empty(dims.evaluate_shape(node.shape, self._sizes.ints), dtype=node.dtype, device="meta")

        with _disable_current_modes():
            return FakeTensor(
                self._mode, self._once((node.type, torch.is_inference_mode_enabled()), without_data), _CPU
            )

    def results(self, func: Any, args: Any, kwargs: Any) -> TensorType | list[TensorType]:
        def by_the_rule() -> TensorType | list[TensorType]:
            fake_args, fake_kwargs = mapped(self._for_torch, (args, kwargs))
            with self._mode, enable_python_dispatcher():  # many shape rules take symbols in Python only
                result = func(*fake_args, **fake_kwargs)
            if isinstance(result, tuple) and not func.is_view:
                return [*map(self._type, result)]
            if not isinstance(result, Tensor):
                raise UnsupportedError(f"the operator {func} is not supported")
            return self._type(result)

        return self._once((func, self._sizes.decider, _signature((args, kwargs))), by_the_rule)

    def reshaped(self, node: Node, shape: Any) -> dims.Shape:
        """`shape`, with its -1 worked out."""

        def by_the_rule() -> dims.Shape:
            args = mapped(self._for_torch, (node, shape))
            with self._mode, self._sizes.decided_by("torch"), self._sizes.suppress_guards():  # about strides
                return self._type(torch.ops.aten.reshape.default(*args)).shape

        return self._once(_signature((node, shape)), by_the_rule)

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _for_torch(self, arg: Any) -> Any:
        return self.empty(arg) if isinstance(arg, Node) else dims.evaluate(arg, self._sizes.ints)

    def _type(self, tensor: Tensor) -> TensorType:
        shape = [self._sizes.dim(size) if isinstance(size, torch.SymInt) else size for size in tensor.shape]
        return TensorType(tuple(shape), tensor.dtype)


def _signature(arg: Any) -> Any:
    """All of an argument that a result's type can depend on."""
    if isinstance(arg, dict | list | tuple):
        return tuple(map(_signature, arg.items() if isinstance(arg, dict) else arg))
    return arg.type if isinstance(arg, Node) else (type(arg), arg)  # 1, 1.0 and True are equal
