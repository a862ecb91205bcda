"""The dispatch mode that turns a function's operator calls into nodes.

Tensors that depend on an input or a weight are fake, with the dynamic sizes as symbols. All others stay real, so
a model may build tables and branch on them as it likes: only the results reach the graph.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from etkit.errors import UnsupportedError
from etkit.graph import dims
from etkit.graph.bindings import Bindings, View
from etkit.graph.build import Builder, inverse_order
from etkit.graph.dims import Size
from etkit.graph.evaluate import fold
from etkit.graph.fakes import Fakes
from etkit.graph.idioms import KEPT_WHOLE, REWRITES, aten
from etkit.graph.ir import Condition, Node, leaves, mapped
from etkit.graph.sizes import Sizes

_SAME_TENSOR = {aten.detach.default, aten.detach_.default, aten.alias.default, aten.lift_fresh.default}
_READS_VALUES = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default}
_OVERWRITES = {aten.copy_.default, aten.copy.default}  # they don't read their first argument
_TO_THE_END = 2**62  # a slice's end from here on


class TorchCalls(TorchFunctionMode):
    """Sees the model's calls of torch before they become operators."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._recorder.sizes.decided_by("torch"):
            result = func(*args, **kwargs or {})
            # Every fake tensor is contiguous, so these return it where the real one might be copied.
            asks_for_a_layout = func is Tensor.contiguous or (func is Tensor.to and "memory_format" in (kwargs or {}))
            if asks_for_a_layout and isinstance(result, FakeTensor):
                return self._recorder.view(View(result, lambda node: node, may_be_copy=True))
            return result


class Recorder(TorchDispatchMode):
    def __init__(self, ranges: Mapping[Size, range]) -> None:
        super().__init__()
        self.builder, self.sizes = Builder(), Sizes(ranges)
        self.branches_for_one: dict[Size, str] = {}  # the first module that has one
        self._bindings = Bindings()
        self.node = self._bindings.node
        self._fakes = Fakes(self.sizes)
        self._views: dict[Any, Callable[..., View]] = {
            aten.view.default: self._viewed,
            aten.reshape.default: self._reshaped,
            aten.permute.default: self._permuted,
            aten.slice.Tensor: self._sliced,
        }

    @contextlib.contextmanager
    def naming(self, model: torch.nn.Module) -> Iterator[None]:
        """Keep `builder.module` at the name of the module that is running, its own hooks included."""
        stack = [""]

        def enter(name: str) -> None:
            self.check_sizes()
            stack.append(name)
            self.builder.module = name

        def leave(module: torch.nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, FakeTensor):
                self.node(output)  # refuses one whose contents are not known
            self.check_sizes()
            stack.pop()
            self.builder.module = stack[-1]

        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: enter(name), prepend=True))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def check_sizes(self) -> None:
        for size in self.sizes.check():
            self.branches_for_one.setdefault(size, self.builder.module)

    @contextlib.contextmanager
    def branch(self, condition: Condition) -> Iterator[None]:
        """What is recorded inside is computed only where `condition` holds."""
        self.builder.when += (condition,)
        with self._bindings.within_branch():
            yield
        self.builder.when = self.builder.when[:-1]

    def tensor(self, node: Node) -> Tensor:
        """A new fake tensor that stands for `node`."""
        tensor = self._fakes.empty(node)
        self._bindings.bind(tensor, node)
        return tensor

    def view(self, view: View) -> Tensor:
        node = view.derive(self.node(view.base))
        with torch.inference_mode(view.base.is_inference()):  # a view of one kind of tensor can't be the other
            tensor = self._fakes.empty(node)
        self._bindings.bind_view(tensor, view)
        return tensor

    def lift(self, args: Any) -> Any:
        """Arguments in the graph's terms."""

        def convert(arg: Any) -> Any:
            if isinstance(arg, torch.SymInt | torch.SymFloat):
                return self.sizes.dim(arg)
            return self.node(arg) if isinstance(arg, Tensor) else arg

        return mapped(convert, args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return torch.device("cpu")
        for arg in leaves((args[1:] if func in _OVERWRITES else args, kwargs)):
            self._bindings.note_read(arg)
        if not any(map(self._bindings.is_traced, leaves((args, kwargs)))):
            return self._compute(func, args, kwargs)
        if func in _SAME_TENSOR:
            return args[0]
        if func in self._views:
            return self.view(self._views[func](*args, **kwargs))
        if func in _READS_VALUES:
            return self._read_values(func, args)
        with self:
            result = self._rewritten(func, args, kwargs)
        return self._record(func, args, kwargs) if result is NotImplemented else result

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An operator on real tensors alone."""
        if func._schema.is_mutable and func not in _SAME_TENSOR:
            self._bindings.require_writable(kwargs.get("out", args[0]))
        result = func(*args, **kwargs)
        self._bindings.note_results(leaves(result), () if func is aten.lift_fresh.default else leaves(args))
        return result

    def _rewritten(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.matmul.default and args[1].dim() == 2 and self.node(args[1]).fixed:
            return aten.linear(args[0], args[1].t())
        if func in REWRITES:
            with self.sizes.decided_by("tracer" if func.is_view else "torch"):
                return REWRITES[func](*args, **kwargs)
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        return NotImplemented if func in KEPT_WHOLE else func.decompose(*args, **kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        if func is aten.as_strided.default:
            raise UnsupportedError(f"the operator {func} is not supported")
        lifted, options = self.lift((args, kwargs))
        result = self._fakes.results(func, lifted, options)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UnsupportedError(f"it draws random numbers ({func})")
        if isinstance(result, list):
            return tuple(map(self.tensor, self.builder.add_several(func, lifted, result, options)))
        shape, dtype = result.shape, result.dtype
        options = {"dtype": dtype} if func is aten._to_copy.default else options

        def call(*first: Any) -> Node:
            is_copy = func in (aten.clone.default, aten._to_copy.default, aten.expand.default)
            if is_copy and (dtype, shape) == (first[0].dtype, first[0].shape):
                return first[0]
            return self.builder.call(func, (*first, *lifted[1:]), shape, dtype, options)

        if func.is_view:
            is_whole = call(lifted[0]) is lifted[0]
            return self.view(View(args[0], call, (lambda old, new: new) if is_whole else None))
        return self.tensor(call(*lifted[:1]))

    def _read_values(self, func: Any, args: Any) -> Any:
        nodes = self.lift(args)
        if not all(node.fixed for node in nodes):
            raise UnsupportedError(f"its control flow ({func}) depends on the values in a tensor, and a graph's can't")
        return func(*map(fold, nodes))

    def _viewed(self, base: Tensor, sizes: Any) -> View:
        build, shape = self.builder, self._fakes.reshaped(*self.lift((base, sizes)))
        return View(base, lambda x: build.reshape(x, shape), lambda old, new: build.reshape(new, old.shape))

    def _reshaped(self, base: Tensor, sizes: Any) -> View:
        view, source = self._viewed(base, sizes), self.node(base)
        view.may_be_copy = _without_ones(source) != _without_ones(view.derive(source))
        return view

    def _permuted(self, base: Tensor, axes: Sequence[int]) -> View:
        build, order = self.builder, [axis % len(axes) for axis in axes]
        inverse = inverse_order(order)
        return View(base, lambda x: build.permute(x, order), lambda old, new: build.permute(new, inverse))

    def _sliced(self, base: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> View:
        build, axis = self.builder, axis % base.dim()
        with self.sizes.decided_by("tracer"):  # where a slice is cut short is a branch like any other
            end = _within(end, base.shape[axis], base.shape[axis])
            if self.lift(start) == -dims.KEPT:  # which no call has more of than positions
                start, size = end + start, -start
            else:
                start = _within(start, 0, base.shape[axis])
                size = (end - start + step - 1) // step if end > start else 0
        start, size = self.lift((start, size))
        where = (axis, start, start + (size - 1) * step + 1, step)

        def write_back(old: Node, new: Node) -> Node:
            return build.add(aten.slice_scatter.default, (old, new, *where), old.shape, old.dtype) if size else old

        return View(base, lambda x: build.slice(x, axis, start, size, step), write_back)

    def _in_place(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        name, target = func._schema.name.removeprefix("aten::"), args[0]
        if not name.endswith("_") or name.endswith("__") or torch.Tag.inplace_view in func.tags:
            raise UnsupportedError(f"the operator {func} is not supported")
        self.node(target)  # refuses one whose contents are not known
        result = getattr(getattr(aten, name[:-1]), func._overloadname)(*args, **kwargs)
        self._bindings.write(target, self.node(result.to(target.dtype)))
        return target


def _without_ones(node: Node) -> list[dims.Dim]:
    return [dim for dim in node.shape if dim != 1]


def _within(index: Any, default: Any, size: Any) -> Any:
    """A slice's start or end, from 0 to `size`."""
    if index is None:
        return default
    if isinstance(index, int) and index >= _TO_THE_END:
        return size
    if index < 0:
        return 0 if index + size < 0 else index + size
    return size if index > size else index
