"""Record what a function of tensors computes, without reading a weight.

Tensors that depend on an input or a weight are fake, with the input's length as a symbol. All others stay real, so
a model may build tables and branch on them as it likes: only the results reach the graph.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from etkit.errors import NEEDS_FAMILY, UnsupportedError, first_line
from etkit.graph import dims
from etkit.graph.bindings import Bindings, View
from etkit.graph.build import Builder
from etkit.graph.dims import LENGTH, Shape
from etkit.graph.evaluate import fold
from etkit.graph.idioms import KEPT_WHOLE, REWRITES, aten
from etkit.graph.ir import INPUT, Graph, Node, leaves, mapped
from etkit.graph.lengths import Lengths
from etkit.graph.sweep import sweep

Signature = Sequence[tuple[Shape, torch.dtype]]

_recorder: ContextVar["Recorder"] = ContextVar("recorder")
_SAME_TENSOR = {aten.detach.default, aten.detach_.default, aten.alias.default, aten.lift_fresh.default}
_READS_VALUES = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default}
_OVERWRITES = {aten.copy_.default, aten.copy.default}  # they don't read their first argument
_SAME = 1e-4  # of a result's size
_TO_THE_END = 2**62  # a slice's end from here on


def trace(function: Callable[..., Tensor], signature: Signature, lengths: range, model: torch.nn.Module) -> Graph:
    """The graph of `function`, for every LENGTH in `lengths`. `model` lends its modules' names."""
    recorder = Recorder(lengths)
    inputs = [Node(INPUT, (), shape, dtype) for shape, dtype in signature]
    token = _recorder.set(recorder)
    try:
        with torch.inference_mode(), recorder.naming(model), _Calls(recorder), recorder:
            output = recorder.node(function(*map(recorder.tensor, inputs)))
        recorder.check_lengths()
        graph = recorder.builder.graph(inputs, output, lengths[-1])
        if recorder.branches_for_one:
            fixed = [(mapped(lambda dim: dims.evaluate(dim, {LENGTH: 1}), shape), dtype) for shape, dtype in signature]
            if not _agree(graph, trace(function, fixed, range(1, 2), model)):
                recorder.builder.module = recorder.branches_for_one[0]
                raise UnsupportedError("it branches on the input's length, and computes something else for 1")
    except Exception as error:
        where = recorder.builder.module
        place = f"{where} ({type(model.get_submodule(where)).__name__})" if where else type(model).__name__
        raise UnsupportedError(f"Can't export {place}: {first_line(error)}.", NEEDS_FAMILY) from error
    finally:
        _recorder.reset(token)
    return graph


def _agree(general: Graph, for_one: Graph) -> bool:
    """Whether a branch for one token is only a shortcut: three such calls in a row give the same either way."""
    random = torch.Generator().manual_seed(0)

    def example(node: Node, position: int) -> Tensor:
        if node.dtype.is_floating_point:
            return torch.randn(node.shape, generator=random).to(node.dtype)
        return torch.full(node.shape, position, dtype=node.dtype)

    calls = [[example(node, position) for node in for_one.inputs] for position in range(3)]
    first, second = (torch.stack(sweep(graph, [calls])).float() for graph in (general, for_one))
    return first.shape == second.shape and bool((first - second).abs().max() <= _SAME * second.square().mean().sqrt())


def emit(op: Callable[..., Tensor], *args: Any, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Record a call of one of `etkit.graph.ops`."""
    recorder = _recorder.get()
    return recorder.tensor(recorder.builder.add(op, recorder.lift(args), recorder.lift(shape), dtype))


def node_of(tensor: Tensor) -> Node:
    return _recorder.get().node(tensor)


class _Calls(TorchFunctionMode):
    """Sees the model's calls of torch before they become operators."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._recorder.lengths.decided_by("torch"):
            result = func(*args, **kwargs or {})
            # Every fake tensor is contiguous, so these return it where the real one might be copied.
            asks_for_a_layout = func is Tensor.contiguous or (func is Tensor.to and "memory_format" in (kwargs or {}))
            if asks_for_a_layout and isinstance(result, FakeTensor):
                return self._recorder.view(View(result, lambda node: node, may_be_copy=True))
            return result


class Recorder(TorchDispatchMode):
    def __init__(self, lengths: range) -> None:
        super().__init__()
        self.builder, self.lengths = Builder(), Lengths(lengths)
        self.branches_for_one: list[str] = []  # the modules that have one
        self._bindings = Bindings()
        self.node = self._bindings.node
        self._fake = FakeTensorMode(shape_env=self.lengths, allow_non_fake_inputs=True, static_shapes=True)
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
            self.check_lengths()
            stack.append(name)
            self.builder.module = name

        def leave(module: torch.nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, FakeTensor):
                self.node(output)  # refuses one whose contents are not known
            self.check_lengths()
            stack.pop()
            self.builder.module = stack[-1]

        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: enter(name), prepend=True))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def check_lengths(self) -> None:
        if self.lengths.check():
            self.branches_for_one.append(self.builder.module)

    def tensor(self, node: Node) -> Tensor:
        """A new fake tensor that stands for `node`."""
        self._bindings.bind(tensor := self._empty(node), node)
        return tensor

    def view(self, view: View) -> Tensor:
        self._bindings.bind_view(tensor := self._empty(view.derive(self.node(view.base))), view)
        return tensor

    def _empty(self, node: Node) -> Tensor:
        shape = [dims.evaluate(dim, {LENGTH: self.lengths.length}) for dim in node.shape]
        with _disable_current_modes(), self._fake:
            return torch.empty(shape, dtype=node.dtype)

    def lift(self, args: Any) -> Any:
        """Arguments in the graph's terms."""

        def convert(arg: Any) -> Any:
            if isinstance(arg, torch.SymInt | torch.SymFloat):
                return self.lengths.dim(arg)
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
            with self.lengths.decided_by("tracer" if func.is_view else "torch"):
                return REWRITES[func](*args, **kwargs)
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        return NotImplemented if func in KEPT_WHOLE else func.decompose(*args, **kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        def stand_in(arg: Any) -> Any:
            needs_one = isinstance(arg, Tensor) and not isinstance(arg, FakeTensor)
            return self._empty(self.node(arg)) if needs_one else arg

        fake_args, fake_kwargs = mapped(stand_in, (args, kwargs))
        with self._fake, enable_python_dispatcher():  # many shape rules take symbols in Python only
            result = func(*fake_args, **fake_kwargs)
        if not isinstance(result, Tensor) or func is aten.as_strided.default:
            raise UnsupportedError(f"the operator {func} is not supported")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UnsupportedError(f"it draws random numbers ({func})")
        shape, dtype = self.lift(result.shape), result.dtype
        lifted, options = self.lift(args), {"dtype": dtype} if func is aten._to_copy.default else self.lift(kwargs)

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
        build, source = self.builder, self._empty(self.node(base))
        with self._fake, self.lengths.decided_by("torch"), self.lengths.suppress_guards():  # about strides
            shape = self.lift(aten.reshape.default(source, sizes).shape)
        return View(base, lambda x: build.reshape(x, shape), lambda old, new: build.reshape(new, old.shape))

    def _reshaped(self, base: Tensor, sizes: Any) -> View:
        view, source = self._viewed(base, sizes), self.node(base)
        before, after = ([dim for dim in node.shape if dim != 1] for node in (source, view.derive(source)))
        view.may_be_copy = before != after
        return view

    def _permuted(self, base: Tensor, axes: Sequence[int]) -> View:
        build, order = self.builder, [axis % len(axes) for axis in axes]
        inverse = [order.index(axis) for axis in range(len(order))]
        return View(base, lambda x: build.permute(x, order), lambda old, new: build.permute(new, inverse))

    def _sliced(self, base: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> View:
        build, axis = self.builder, axis % base.dim()
        with self.lengths.decided_by("tracer"):  # where a slice is cut short is a branch like any other
            start, end = _within(start, 0, base.shape[axis]), _within(end, base.shape[axis], base.shape[axis])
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


def _within(index: Any, default: Any, size: Any) -> Any:
    """A slice's start or end, from 0 to `size`."""
    if index is None:
        return default
    if isinstance(index, int) and index >= _TO_THE_END:
        return size
    if index < 0:
        return 0 if index + size < 0 else index + size
    return size if index > size else index
