"""Record what a function of tensors computes, without reading a weight.

Tensors that depend on an input or a weight are fake, with the input's length as a symbol. All others stay real, so
a model may build tables and branch on them as it likes: only the results reach the graph.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from etkit.checkpoint.weights import LazyWeight
from etkit.errors import UnsupportedError, first_line
from etkit.graph import dims
from etkit.graph.build import Builder
from etkit.graph.dims import LENGTH, Shape
from etkit.graph.evaluate import fold
from etkit.graph.idioms import KEPT_WHOLE, REWRITES, aten
from etkit.graph.ir import CONSTANT, INPUT, WEIGHT, Graph, Node, leaves, mapped

Signature = Sequence[tuple[Shape, torch.dtype]]

_recorder: ContextVar["Recorder"] = ContextVar("recorder")
_SAME_TENSOR = {aten.detach.default, aten.detach_.default, aten.alias.default, aten.lift_fresh.default}
_VIEWS = {aten.reshape.default, aten.permute.default, aten.slice.Tensor}
_READS_VALUES = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default}
_SLICE_DEFAULTS: list[Any] = [0, None, None, 1]
_DATA_DEPENDENT = "depends on the values in a tensor, and a graph can't"


def trace(function: Callable[..., Tensor], signature: Signature, lengths: range, model: torch.nn.Module) -> Graph:
    """The graph of `function`, for every LENGTH in `lengths`. `model` lends its modules' names."""
    recorder = Recorder(lengths)
    inputs = [Node(INPUT, (), shape, dtype) for shape, dtype in signature]
    token = _recorder.set(recorder)
    try:
        with torch.inference_mode(), recorder.naming(model), recorder:
            output = recorder.node(function(*map(recorder.tensor, inputs)))
        recorder.check_guards()
    except Exception as error:
        where = recorder.builder.module
        place = f"{where} ({type(model.get_submodule(where)).__name__})" if where else type(model).__name__
        raise UnsupportedError(
            f"Can't export {place}: {first_line(error)}.",
            "This architecture needs a family of its own: see docs/adding-a-model.md.",
        ) from error
    finally:
        _recorder.reset(token)
    return recorder.builder.graph(inputs, output, lengths[-1])


def emit(op: Callable[..., Tensor], *args: Any, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Record a call of one of `etkit.graph.ops`."""
    recorder = _recorder.get()
    return recorder.tensor(recorder.builder.add(op, recorder.lift(args), recorder.lift(shape), dtype))


def node_of(tensor: Tensor) -> Node:
    return _recorder.get().node(tensor)


@dataclass
class _Binding:
    """What a tensor holds now. A view follows its base, and writes through to it."""

    tensor: Tensor  # held, so that its id isn't used again
    node: Node
    base: Tensor | None = None
    base_node: Node | None = None
    derive: Callable[[Node], Node] | None = None
    write_back: Callable[[Node, Node], Node] | None = None


class Recorder(TorchDispatchMode):
    def __init__(self, lengths: range) -> None:
        super().__init__()
        self.builder = Builder()
        self._bindings: dict[int, _Binding] = {}
        self._real_views: dict[int, Tensor] = {}
        self._lengths = [n for n in (*lengths[:16], *lengths[:: len(lengths) // 61 + 1], lengths[-1]) if n > 1]
        self._shapes = ShapeEnv()
        self._fake = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True, static_shapes=True)
        hint = max(lengths[-1] - 1, 2)  # the bound is often a round number, which invites special cases
        self._symbol = self._shapes.create_symbol(hint, ConstantSource("length"), DimDynamic.DYNAMIC)
        self._length = self._shapes.create_symintnode(self._symbol, hint=hint)
        self._guards_checked = 0

    @contextlib.contextmanager
    def naming(self, model: torch.nn.Module) -> Iterator[None]:
        """Keep `builder.module` at the name of the module that is running."""
        names = {module: name for name, module in model.named_modules()}
        stack = [""]

        def enter(module: torch.nn.Module, args: Any) -> None:
            self.builder.module = names.get(module, stack[-1])
            stack.append(self.builder.module)

        def leave(module: torch.nn.Module, args: Any, output: Any) -> None:
            self.check_guards()
            stack.pop()
            self.builder.module = stack[-1]

        hooks = torch.nn.modules.module
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
            yield

    def check_guards(self) -> None:
        """A branch on the length was traced one way only, so it has to go that way for every length."""
        for guard in self._shapes.guards[self._guards_checked :]:
            if isinstance(guard.expr, sympy.Ne) and guard.expr.rhs == 1:  # a shortcut for a size of one
                continue
            for length in self._lengths:
                if not guard.expr.subs(self._symbol, length):
                    condition = guard.expr.subs(self._symbol, LENGTH)
                    raise UnsupportedError(f"it branches on the input's length ({condition})")
        self._guards_checked = len(self._shapes.guards)

    def tensor(self, node: Node) -> Tensor:
        """A new fake tensor that stands for `node`."""
        tensor = self._empty(node)
        self._bindings[id(tensor)] = _Binding(tensor, node)
        return tensor

    def _empty(self, node: Node) -> Tensor:
        with _disable_current_modes(), self._fake:
            return torch.empty([dims.evaluate(dim, {LENGTH: self._length}) for dim in node.shape], dtype=node.dtype)

    def node(self, tensor: Tensor) -> Node:
        binding = self._bindings.get(id(tensor))
        if binding is None and isinstance(tensor, LazyWeight):
            node = Node(WEIGHT, (tensor,), tuple(tensor.shape), tensor.dtype, fixed=True)
            binding = self._bindings[id(tensor)] = _Binding(tensor, node)
        if binding is None:
            if tensor.is_meta or isinstance(tensor, FakeTensor):
                raise UnsupportedError("it uses a tensor without data, which is not in the checkpoint")
            with _disable_current_modes():
                return Node(CONSTANT, (tensor.clone(),), tuple(tensor.shape), tensor.dtype, fixed=True)
        if binding.base is not None and binding.derive and (base := self.node(binding.base)) is not binding.base_node:
            binding.node, binding.base_node = binding.derive(base), base
        return binding.node

    def lift(self, args: Any) -> Any:
        """Arguments in the graph's terms."""

        def convert(arg: Any) -> Any:
            if isinstance(arg, torch.SymInt | torch.SymFloat):
                expression: Any = arg.node._expr
                if expression.free_symbols - {self._symbol}:
                    raise UnsupportedError(f"a size {_DATA_DEPENDENT}")
                return dims.plain(expression.xreplace({self._symbol: LENGTH}))
            return self.node(arg) if isinstance(arg, Tensor) else arg

        return mapped(convert, args)

    def _is_traced(self, arg: Any) -> bool:
        return isinstance(arg, LazyWeight | FakeTensor | torch.SymInt | torch.SymFloat) or id(arg) in self._bindings

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return torch.device("cpu")
        if not any(map(self._is_traced, leaves((args, kwargs)))):
            result = func(*args, **kwargs)
            if func.is_view and func not in _SAME_TENSOR and result is not args[0]:
                self._real_views.update({id(view): view for view in leaves(result)})
            return result
        if func in _SAME_TENSOR:
            return args[0]
        if func in _VIEWS:
            return self._view(func, *args, **kwargs)
        if func in _READS_VALUES:
            return self._read_values(func, args)
        with self:
            result = self._rewritten(func, args, kwargs)
        return self._record(func, args, kwargs) if result is NotImplemented else result

    def _rewritten(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.matmul.default and args[1].dim() == 2 and self.node(args[1]).fixed:
            return aten.linear(args[0], args[1].t())
        if func in REWRITES:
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
        if not isinstance(result, Tensor):
            raise UnsupportedError(f"the operator {func} is not supported")
        shape = self.lift(result.shape)
        if func in (aten.clone.default, aten._to_copy.default, aten.expand.default):
            source = self.node(args[0])
            if result.dtype == source.dtype and shape == source.shape:
                return self.tensor(source)
        if func is aten._to_copy.default:
            kwargs = {"dtype": result.dtype}
        return self.tensor(self.builder.call(func, self.lift(args), shape, result.dtype, self.lift(kwargs)))

    def _read_values(self, func: Any, args: Any) -> Any:
        nodes = self.lift(args)
        if not all(node.fixed for node in nodes):
            raise UnsupportedError(f"its control flow ({func}) {_DATA_DEPENDENT}")
        return func(*map(fold, nodes))

    def _view(self, func: Any, base: Tensor, *args: Any) -> Tensor:
        build = self.builder
        # A reshape asks about strides, which a graph doesn't have.
        with self._fake, self._shapes.suppress_guards() if func is aten.reshape.default else contextlib.nullcontext():
            shape = self.lift(func(self._empty(self.node(base)), *args).shape)
        if func is aten.reshape.default:
            derive, write_back = (lambda x: build.reshape(x, shape)), (lambda old, new: build.reshape(new, old.shape))
        elif func is aten.permute.default:
            order = [axis % len(shape) for axis in args[0]]
            inverse = [order.index(axis) for axis in range(len(order))]
            derive, write_back = (lambda x: build.permute(x, order)), (lambda old, new: build.permute(new, inverse))
        else:
            axis, start, _, step = [*args, *_SLICE_DEFAULTS[len(args) :]]
            axis, start = axis % len(shape), 0 if start is None else start
            start = self.lift(torch.sym_max(start + base.shape[axis], 0) if start < 0 else start)
            where = (axis, start, start + (shape[axis] - 1) * step + 1, step)
            derive, write_back = (
                lambda x: build.slice(x, axis, start, shape[axis], step),
                lambda old, new: build.add(aten.slice_scatter.default, (old, new, *where), old.shape, old.dtype),
            )
        base_node = self.node(base)
        view = self._empty(node := derive(base_node))
        self._bindings[id(view)] = _Binding(view, node, base, base_node, derive, write_back)
        return view

    def _in_place(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        name = func._schema.name.removeprefix("aten::")
        if not name.endswith("_") or name.endswith("__"):
            raise UnsupportedError(f"the operator {func} is not supported")
        result = getattr(getattr(aten, name[:-1]), func._overloadname)(*args, **kwargs)
        self._assign(args[0], self.node(result.to(args[0].dtype)))
        return args[0]

    def _assign(self, tensor: Tensor, node: Node) -> None:
        if id(tensor) in self._real_views or isinstance(tensor, LazyWeight):
            raise UnsupportedError("it changes one of its own tensors in place")
        binding = self._bindings.get(id(tensor))
        if binding and binding.base is not None and binding.write_back:
            self._assign(binding.base, binding.write_back(self.node(binding.base), node))
        else:
            self._bindings[id(tensor)] = _Binding(tensor, node)
