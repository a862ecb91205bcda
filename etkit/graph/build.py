"""Add nodes to a graph, leaving out those that change nothing or that are already there."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from etkit.errors import UnsupportedError
from etkit.graph import dims, ops
from etkit.graph.dims import Dim, Shape, Size
from etkit.graph.ir import Condition, Graph, Node, Op, Several, State, TensorType, leaves, mapped, needed

aten: Any = torch.ops.aten

Options = dict[str, Any]


class Builder:
    def __init__(self) -> None:
        # Of the nodes that are added next.
        self.module = ""
        self.when: tuple[Condition, ...] = ()
        self._nodes: dict[Any, Node] = {}

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes.values())

    def add(self, op: Op, args: Sequence[Any], shape: Shape, dtype: torch.dtype, kwargs: Options | None = None) -> Node:
        return self._added(Node(op, tuple(args), mapped(dims.plain, shape), dtype, kwargs or {}))

    def add_several(
        self, op: Op, args: Sequence[Any], results: Sequence[TensorType], kwargs: Options | None = None
    ) -> list[Node]:
        """A call with several results, and a node for each."""
        call = self._added(Several(op, tuple(args), (), results[0].dtype, kwargs or {}, results=tuple(results)))
        return [self.add(ops.pick, (call, index), part.shape, part.dtype) for index, part in enumerate(results)]

    def copy(self, node: Node, renewed: Callable[[Any], Any]) -> Node:
        """`node`, on what `renewed` makes of each argument."""
        args, kwargs = mapped(renewed, (node.args, node.kwargs))
        return self._added(dataclasses.replace(node, args=args, kwargs=kwargs))

    def _added(self, node: Node) -> Node:
        """`node`; or an equal one that every call which gets here has computed."""
        node.args, node.kwargs = mapped(dims.plain, (node.args, node.kwargs))
        # 1, 1.0 and True are equal as keys, and differ as arguments.
        key = (node.op, *mapped(lambda arg: (type(arg), arg), (node.args, sorted(node.kwargs.items()))))
        for depth in range(len(self.when) + 1):
            if known := self._nodes.get((key, self.when[:depth])):
                return known
        arguments = list(leaves((node.args, node.kwargs)))
        if self.when and any(isinstance(arg, State) for arg in arguments):
            raise UnsupportedError("it uses a state within a branch")
        if node.op not in (ops.cond, ops.hold, ops.mix):
            self.require_in_reach(node.inputs())
        node.module, node.fixed = self.module, all(map(_is_fixed, arguments))
        node.when = () if node.fixed else self.when
        self._nodes[key, node.when] = node
        return node

    def require_in_reach(self, nodes: Sequence[Node]) -> None:
        if any(node.when != self.when[: len(node.when)] for node in nodes):
            raise UnsupportedError("it uses a tensor outside the branch that computes it")

    def call(self, op: Any, args: Sequence[Any], shape: Shape, dtype: torch.dtype, kwargs: Options) -> Node:
        """As `add`, but work goes before its inputs' permutation where it can, which then often meets its inverse."""
        moved = None
        if op == aten.cat.default:
            moved = self._joined_first(args[0], args[1] if len(args) > 1 else 0, shape, dtype)
        elif op == aten.mean.dim:
            moved = self._averaged_first(args, shape, dtype, kwargs)
        elif torch.Tag.pointwise in op.tags:
            moved = self._elementwise_first(op, args, shape, dtype, kwargs)
        return moved or self.add(op, args, shape, dtype, kwargs)

    def _joined_first(self, parts: Sequence[Node], axis: int, shape: Shape, dtype: torch.dtype) -> Node | None:
        order = _order(parts[0])
        if order is None or any(_order(part) != order for part in parts):
            return None
        inner_shape = tuple(shape[index] for index in inverse_order(order))
        joined = self.add(aten.cat.default, ([part.args[0] for part in parts], order[axis]), inner_shape, dtype)
        return self.permute(joined, order)

    def _averaged_first(self, args: Sequence[Any], shape: Shape, dtype: torch.dtype, kwargs: Options) -> Node | None:
        """A norm's mean goes with its elementwise work."""
        x, order = args[0], _order(args[0])
        if order is None or order[-1] != len(order) - 1 or shape != (*x.shape[:-1], 1):
            return None
        inner = x.args[0]
        return self.permute(self.add(aten.mean.dim, (inner, *args[1:]), (*inner.shape[:-1], 1), dtype, kwargs), order)

    def _elementwise_first(
        self, op: Op, args: Sequence[Any], shape: Shape, dtype: torch.dtype, kwargs: Options
    ) -> Node | None:
        tensors = [arg for arg in args if isinstance(arg, Node) and arg.shape]
        orders = {_order(x) for x in tensors if not x.fixed} - {None}
        order = orders.pop() if len(orders) == 1 else None
        if order is None or len(order) != len(shape):
            return None
        inverse, inner = inverse_order(order), {}
        for x in tensors:
            widened = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
            inner[x] = self.permute(widened, inverse)
        if any(_order(x) and not x.fixed for x in inner.values()):  # it would only be permuted the other way
            return None
        inner_args = [inner.get(arg, arg) if isinstance(arg, Node) else arg for arg in args]
        return self.permute(self.add(op, inner_args, tuple(shape[axis] for axis in inverse), dtype, kwargs), order)

    def reshape(self, x: Node, shape: Shape) -> Node:
        if x.op == aten.reshape.default:
            x = x.args[0]
        return x if x.shape == tuple(shape) else self.add(aten.reshape.default, (x, shape), shape, x.dtype)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        if x.op == aten.permute.default:
            x, order = x.args[0], [x.args[1][axis] for axis in order]
        shape = tuple(x.shape[axis] for axis in order)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.add(aten.permute.default, (x, order), shape, x.dtype)

    def slice(self, x: Node, axis: int, start: Dim, size: Dim, step: int = 1) -> Node:
        if size == x.shape[axis]:
            return x
        if x.op == aten.permute.default:
            return self.permute(self.slice(x.args[0], x.args[1][axis], start, size, step), x.args[1])
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        return self.add(aten.slice.Tensor, (x, axis, start, start + (size - 1) * step + 1, step), shape, x.dtype)

    def graph(self, inputs: Sequence[Node], outputs: Sequence[Node], sizes: Mapping[Size, range]) -> Graph:
        self.require_in_reach(outputs)
        return Graph(list(inputs), _still_needed(self.nodes, outputs), list(outputs), dict(sizes))


def inverse_order(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _order(node: Node) -> tuple[int, ...] | None:
    return node.args[1] if node.op == aten.permute.default else None


def _is_fixed(arg: Any) -> bool:
    if isinstance(arg, Node):
        return arg.fixed
    return not (dims.is_dynamic(arg) or isinstance(arg, State))


def rewrite(graph: Graph, replacement: Callable[[Builder, Node], Node | None]) -> None:
    """Replace, in place, each node for which `replacement` builds another."""
    build, nodes = Builder(), []
    for node in graph.nodes:
        build.module, build.when, known = node.module, node.when, len(build.nodes)
        if new := replacement(build, node):
            nodes += [added for added in build.nodes[known:] if not added.fixed and added is not new]
            node.op, node.args, node.kwargs = new.op, new.args, new.kwargs  # its users keep pointing at it
        nodes.append(node)
    graph.nodes = _still_needed(nodes, graph.outputs)


def fix_size(graph: Graph, size: Size, value: int) -> None:
    """Give a dynamic size one value, in place."""

    def fixed(arg: Any) -> Any:
        return dims.plain(arg.subs(size, value)) if dims.is_dynamic(arg) else arg

    for node in graph.nodes:
        node.args, node.kwargs, node.shape = mapped(fixed, (node.args, node.kwargs, node.shape))
        if isinstance(node, Several):
            node.results = tuple(TensorType(mapped(fixed, part.shape), part.dtype) for part in node.results)
    del graph.sizes[size]


def _still_needed(nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    return needed(nodes, [*outputs, *(node for node in nodes if node.op is ops.keep)])
