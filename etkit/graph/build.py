"""Add nodes to a graph, leaving out those that change nothing or that are already there."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from etkit.graph import dims, ops
from etkit.graph.dims import Dim, Shape
from etkit.graph.ir import Graph, Node, State, leaves, mapped, needed

aten: Any = torch.ops.aten


class Builder:
    def __init__(self) -> None:
        self.module = ""
        self._nodes: dict[Any, Node] = {}

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes.values())

    def add(
        self, op: Any, args: Sequence[Any], shape: Shape, dtype: torch.dtype, kwargs: dict[str, Any] | None = None
    ) -> Node:
        args, kwargs = mapped(dims.plain, (args, kwargs or {}))
        # 1, 1.0 and True are equal as keys, and differ as arguments.
        key = (op, *mapped(lambda arg: (type(arg), arg), (args, sorted(kwargs.items()))))
        if key not in self._nodes:
            fixed = all(
                arg.fixed if isinstance(arg, Node) else not (dims.is_dynamic(arg) or isinstance(arg, State))
                for arg in leaves((args, kwargs))
            )
            self._nodes[key] = Node(op, args, mapped(dims.plain, shape), dtype, kwargs, self.module, fixed)
        return self._nodes[key]

    def call(self, op: Any, args: Sequence[Any], shape: Shape, dtype: torch.dtype, kwargs: dict[str, Any]) -> Node:
        """As `add`, but elementwise work goes before its inputs' permutation, which then often meets its inverse."""
        tensors = [arg for arg in args if isinstance(arg, Node) and arg.shape]
        if (
            op == aten.cat.default
            and len(orders := {x.op == aten.permute.default and x.args[1] for x in args[0]}) == 1
            and (order := orders.pop())
        ):
            inner_shape = tuple(shape[order.index(axis)] for axis in range(len(order)))
            return self.permute(
                self.add(op, ([x.args[0] for x in args[0]], order[(*args, 0)[1]]), inner_shape, dtype), order
            )
        if op == aten.mean.dim and args[0].op == aten.permute.default and shape == (*args[0].shape[:-1], 1):
            inner, order = args[0].args
            if order[-1] == len(order) - 1:  # a norm's mean goes with its elementwise work
                return self.permute(self.add(op, (inner, *args[1:]), (*inner.shape[:-1], 1), dtype, kwargs), order)
        orders = {x.args[1] for x in tensors if x.op == aten.permute.default and not x.fixed}
        if torch.Tag.pointwise in op.tags and len(orders) == 1 and len(order := orders.pop()) == len(shape):
            inverse = [order.index(axis) for axis in range(len(order))]
            inner = {
                x: self.permute(self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape), inverse) for x in tensors
            }
            if all(x.fixed or x.op != aten.permute.default for x in inner.values()):
                args = [inner.get(arg, arg) if isinstance(arg, Node) else arg for arg in args]
                return self.permute(self.add(op, args, tuple(shape[axis] for axis in inverse), dtype, kwargs), order)
        return self.add(op, args, shape, dtype, kwargs)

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

    def graph(self, inputs: Sequence[Node], output: Node, max_length: int) -> Graph:
        nodes = self.nodes
        kept = [node for node in nodes if node.op is ops.keep]
        return Graph(list(inputs), needed(nodes, [output, *kept]), output, max_length)


def rewrite(graph: Graph, replacement: Callable[[Builder, Node], Node | None]) -> None:
    """Replace, in place, each node for which `replacement` builds another."""
    build, nodes = Builder(), []
    for node in graph.nodes:
        build.module, known = node.module, len(build.nodes)
        if new := replacement(build, node):
            nodes += [added for added in build.nodes[known:] if not added.fixed and added is not new]
            node.op, node.args, node.kwargs = new.op, new.args, new.kwargs  # its users keep pointing at it
        nodes.append(node)
    graph.nodes = nodes
