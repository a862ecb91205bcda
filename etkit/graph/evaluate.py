"""Run a graph in PyTorch: to fold constants, to calibrate, and to hand it to torch.export."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from etkit.checkpoint.weights import LazyWeight
from etkit.graph import dims, ops
from etkit.graph.ir import CONSTANT, WEIGHT, Graph, Node, State, mapped

_BLOCK_ELEMENTS = 1 << 22


def fold(node: Node) -> Tensor:
    """The value of a fixed node. Weights are read now, and not kept."""
    if node.op == WEIGHT:
        return node.args[0].read()
    if node.op == CONSTANT:
        return node.args[0]
    args, kwargs = mapped(lambda arg: fold(arg) if isinstance(arg, Node) else arg, (node.args, node.kwargs))
    return node.op(*args, **kwargs)


def unread(node: Node) -> Tensor:
    """As `fold`, but a weight stays lazy: looking up a table's rows then reads only those."""
    if node.op == torch.ops.aten.slice.Tensor and node.args[0].op == WEIGHT and node.args[1] == 0:
        return node.args[0].args[0].rows(slice(*node.args[2:]))
    return node.args[0] if node.op == WEIGHT else fold(node)


def row_slices(rows: int, width: int) -> list[slice]:
    """A table may be too large to hold in float32, and is then taken in these blocks."""
    step = max(1, _BLOCK_ELEMENTS // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def row_blocks(node: Node) -> Iterator[Tensor]:
    """The value of a fixed node, a block of rows at a time."""
    source = unread(node)
    if len(node.shape) != 2:
        yield fold(node)
        return
    for rows in row_slices(*node.shape):
        yield source.read(rows) if isinstance(source, LazyWeight) else source[rows]


def run(
    graph: Graph,
    *inputs: Tensor,
    states: MutableMapping[State, Tensor] | None = None,
    fixed: Callable[[Node], Tensor] = unread,
) -> Tensor:
    """The result of one call, which reads and replaces `states`."""
    call, last_use = Call(graph, inputs, {} if states is None else states), graph.last_uses()
    for node in graph.nodes:
        call.compute(node, fixed)
        call.release(last_use[node])
    return call.values[graph.output]


class Call:
    """One call of a graph, computed a node at a time. States that `states` lacks start as zeros."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], states: MutableMapping[State, Tensor]) -> None:
        self.values = dict(zip(graph.inputs, inputs, strict=True))
        self.states = states
        self._sizes = {
            dim: size
            for node, tensor in self.values.items()
            for dim, size in zip(node.shape, tensor.shape, strict=True)
            if dims.is_dynamic(dim)
        }

    def compute(self, node: Node, fixed: Callable[[Node], Tensor] = unread) -> None:
        def resolve(arg: Any) -> Any:
            if isinstance(arg, Node):
                return fixed(arg) if arg.fixed else self.values[arg]
            if isinstance(arg, State):
                return self.states[arg] if arg in self.states else torch.zeros(arg.shape, dtype=arg.dtype)
            return dims.evaluate(arg, self._sizes)

        self.values[node] = node.op(*mapped(resolve, node.args), **mapped(resolve, node.kwargs))
        if state := ops.written_state(node.op, node.args):
            self.states[state] = self.values[node]

    def release(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.values.pop(node, None)
