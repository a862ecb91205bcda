"""Run a graph in PyTorch: to fold constants, to calibrate, and to hand it to torch.export."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from etkit.graph import dims, ops
from etkit.graph.ir import CONSTANT, WEIGHT, Graph, Node, State, mapped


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


def run(graph: Graph, *inputs: Tensor) -> Tensor:
    """The result of a graph without state."""
    call, last_use = Call(graph, inputs, {}), graph.last_uses()
    for node in graph.nodes:
        call.compute(node)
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
