"""A method under construction: tensors, and the kernel calls, delegate calls and jumps that compute them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from etkit.graph import dims
from etkit.graph.dims import Dim, Shape
from etkit.graph.ir import leaves
from etkit.pte.file import Writer
from etkit.pte.schema import Json

_MOST_WEIGHT_BYTES = 1 << 24
_SCALAR_KERNELS = {
    "Add": "add", "Mul": "mul", "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod",
    "Max": "sym_max", "Min": "sym_min",
}  # fmt: skip


@dataclass(eq=False)
class Value:
    """A tensor of the method."""

    shape: Shape
    dtype: torch.dtype
    base: "Value | None" = None  # it lies in this tensor's memory, `offset` bytes in
    offset: int = 0
    constant: int = 0  # its index among the file's constants
    persistent: bool = False  # it keeps its contents between calls
    for_drafts: bool = False  # it is persistent, and no state of the model's
    borrowed: bool = False  # an input that stays in the caller's memory, where others are copied into the arena
    packed: Json | None = None  # it exists only inside a delegate: how XNNPACK is told of it

    @property
    def root(self) -> "Value":
        return self.base or self


@dataclass(eq=False)
class Scalar:
    """An int or a bool that is computed while the method runs."""


class OptionalTensors(list[Value | None]):
    """An argument of type Tensor?[], which the format tells from Tensor[]."""


@dataclass
class Kernel:
    name: str
    args: Sequence[Any]


@dataclass
class XnnNode:
    kind: str
    inputs: dict[str, Value]
    output: Value
    options: Json


@dataclass
class Delegate:
    nodes: list[XnnNode]


@dataclass
class Jump:
    """Go to step `target` unless `condition` holds."""

    condition: Scalar | bool
    target: int = 0


Step = Kernel | Delegate | Jump
RESIZE = "aten::empty.out"


@dataclass
class Method:
    """XNNPACK nodes gather in one delegate until something outside needs a result of theirs."""

    writer: Writer
    bounds: dict[sympy.Symbol, int]
    inputs: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    symbols: dict[sympy.Symbol, Scalar] = field(default_factory=dict)
    _known: dict[Any, Any] = field(default_factory=dict)  # scalars and views that every path to here has computed
    _pending: dict[Value, XnnNode] = field(default_factory=dict)
    _constants: dict[Any, Value] = field(default_factory=dict)

    def constant(self, tensor: Tensor) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, constant=self.writer.constant(tensor))
        return self._constants.setdefault((value.constant, value.shape, value.dtype), value)

    def xnn(self, kind: str, inputs: dict[str, Value], output: Value, **options: Any) -> Value:
        self._pending[output] = XnnNode(kind, inputs, output, options)
        return output

    def is_pending(self, value: Value) -> bool:
        return value in self._pending

    def maker(self, value: Value, kind: str) -> XnnNode | None:
        """The node that computes `value`, if it is of this kind and in the open delegate."""
        node = self._pending.get(value)
        return node if node and node.kind == kind else None

    def flush(self) -> None:
        """Close the open delegate."""
        if self._pending:
            self.steps.append(Delegate(list(self._pending.values())))
            self._pending = {}

    def flush_if_heavy(self) -> None:
        """The runtime reads all of a delegate's weights before it packs any, and so holds them twice for a time."""
        packed = (value.packed for node in self._pending.values() for value in node.inputs.values() if value.packed)
        if sum(entry["data"][1] for entry in packed if "data" in entry) > _MOST_WEIGHT_BYTES:
            self.flush()

    def kernel(self, name: str, *args: Any, out: Value | Sequence[Value]) -> Any:
        """Call an operator's out variant, whose last arguments and results are `out`."""
        used = [arg for arg in leaves((args, out)) if isinstance(arg, Value)]
        if any(value in self._pending or value.root.persistent for value in used):
            self.flush()
        outs = [out] if isinstance(out, Value) else out
        self.steps.append(Kernel(name, [*map(self._argument, args), *outs, out]))
        return out

    def _argument(self, arg: Any) -> Any:
        return type(arg)(map(self.scalar, arg)) if isinstance(arg, list | tuple) else self.scalar(arg)

    def scalar_kernel(self, name: str, *args: Any) -> Scalar:
        if (name, args) not in self._known:
            if any(isinstance(arg, Value) and arg.root in self._pending for arg in args):
                self.flush()
            self._known[name, args] = Scalar()
            self.steps.append(Kernel(name, [*map(self.scalar, args), self._known[name, args]]))
        return self._known[name, args]

    def assign(self, variable: Scalar, value: Dim) -> None:
        """A scalar keeps its value between calls, and starts as 0. What was computed from it is computed anew."""
        self.steps.append(Kernel("executorch_prim::add.Scalar", [self.scalar(value), 0, variable]))
        names = [symbol for symbol, scalar in self.symbols.items() if scalar is variable]

        def is_stale(key: Any) -> bool:
            return any(leaf is variable or (dims.is_dynamic(leaf) and leaf.has(*names)) for leaf in leaves(key))

        self._known = {key: known for key, known in self._known.items() if not is_stale(key)}

    def scalar(self, dim: Any) -> Any:
        """`dim` as a kernel's argument."""
        functions = {
            kind: lambda a, b, name=name: self.scalar_kernel(f"executorch_prim::{name}.Scalar", a, b)
            for kind, name in _SCALAR_KERNELS.items()
        }
        return dims.evaluate(dim, self.symbols, functions)

    def view(self, value: Value, shape: Shape, start: int = 0) -> Value:
        """The memory of `value`, from element `start`, under another shape. Nothing is copied."""
        key = (value, tuple(shape), start)
        if key not in self._known:
            if value in self._pending:
                self.flush()
            view = Value(tuple(shape), value.dtype, value.root, value.offset + start * value.dtype.itemsize)
            if any(map(dims.is_dynamic, shape)):
                self.resize(view)
            self._known[key] = view
        return self._known[key]

    def copy(self, source: Value, target: Value) -> Value:
        return self.kernel("aten::clone.out", source, None, out=target)

    def resize(self, value: Value) -> None:
        """Give `value` its shape for this call: `empty` resizes its output, and leaves the bytes alone."""
        self.steps.append(Kernel(RESIZE, [[*map(self.scalar, value.shape)], None, value, value]))

    def redirect(self, result: Value, target: Value) -> None:
        """Have the open delegate write `result`, which nothing has used yet, to `target`."""
        node = self._pending.pop(result)
        node.output, self._pending[target] = target, node

    @contextlib.contextmanager
    def only_if(self, comparison: str, left: Dim | Scalar, right: Dim) -> Iterator[None]:
        """The steps added inside run only if `left` and `right` compare so: 'eq', 'gt', ..."""
        self.flush()
        jump = Jump(self.scalar_kernel(f"executorch_prim::{comparison}.Scalar", left, right))
        self.steps.append(jump)
        known = dict(self._known)
        yield
        self.flush()
        self._known = {key: value for key, value in known.items() if self._known.get(key) is value}
        jump.target = len(self.steps)

    @contextlib.contextmanager
    def repeated(self, count: Dim, index: sympy.Symbol) -> Iterator[None]:
        """The steps added inside run `count` times, with `index` counting from 0."""
        with self.only_if("gt", count, 0):
            counter = self.symbols[index] = Scalar()
            self.assign(counter, 0)
            first = len(self.steps)
            yield
            self.flush()
            self.assign(counter, index + 1)
            self.steps.append(Jump(self.scalar_kernel("executorch_prim::ge.Scalar", counter, count), first))
