"""Run a graph in PyTorch: to fold constants, to calibrate, and to hand it to torch.export."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from etkit.graph import dims, ops
from etkit.graph.ir import CONSTANT, WEIGHT, Graph, Node, State, mapped

aten: Any = torch.ops.aten

BLOCK = 1 << 21  # elements


def fold(node: Node) -> Tensor:
    """The value of a fixed node. Weights are read now, and not kept."""
    if node.op == WEIGHT:
        return node.args[0].read()
    if node.op == CONSTANT:
        return node.args[0]
    args, kwargs = mapped(_folded, (node.args, node.kwargs))
    return _apply(node, *args, **kwargs)


def _folded(arg: Any) -> Any:
    return fold(arg) if isinstance(arg, Node) else arg


def _apply(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    assert callable(node.op)
    return node.op(*args, **kwargs)


def fold_rows(node: Node, rows: slice | Tensor) -> Tensor:
    """Some rows of a fixed node. Where it is made row by row from a weight, only those of the weight are read."""
    source = node.args[0]
    if node.op == WEIGHT:
        return source.read(rows)
    if not is_row_wise(node):
        return fold(node)[rows]
    if node.op == aten.slice.Tensor:
        return fold_rows(source, _shifted(rows, node.args[2], node.shape[0]))
    return _apply(node, fold_rows(source, rows), *mapped(_folded, node.args[1:]))


def is_row_wise(node: Node) -> bool:
    if node.op == aten.slice.Tensor:
        takes_rows = node.args[1] == 0 and node.args[4] == 1
    elif node.op == aten.mul.Tensor:
        takes_rows = node.args[0].shape == node.shape and len(getattr(node.args[1], "shape", ())) < len(node.shape)
    else:
        takes_rows = node.op is ops.turn and node.args[2] != 0
    return node.op == WEIGHT or (takes_rows and is_row_wise(node.args[0]))


def _shifted(rows: slice | Tensor, offset: int, count: int) -> slice | Tensor:
    return slice(rows.start + offset, min(rows.stop, count) + offset) if isinstance(rows, slice) else rows + offset


def row_slices(rows: int, width: int, size: int = BLOCK) -> list[slice]:
    """A table may be too large to hold in float32, and is then taken in these blocks."""
    step = max(1, size // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def row_blocks(node: Node, size: int = BLOCK) -> Iterator[Tensor]:
    """The value of a fixed node, a block of rows at a time."""
    if len(node.shape) != 2:
        yield fold(node)
    elif is_row_wise(node):
        yield from (fold_rows(node, rows) for rows in row_slices(node.shape[0], node.shape[1], size))
    else:
        whole = fold(node)
        yield from (whole[rows] for rows in row_slices(node.shape[0], node.shape[1], size))


def run(
    graph: Graph,
    *inputs: Tensor,
    states: MutableMapping[State, Tensor] | None = None,
    fixed: Callable[[Node], Tensor] = fold,
) -> list[Tensor]:
    """The results of one call, which reads and replaces `states`."""
    call, last_use = Call(graph, inputs, {} if states is None else states), graph.last_uses()
    for node in graph.nodes:
        if call.reaches(node):
            call.compute(node, fixed)
        call.release(last_use[node])
    return call.results(fixed)


def as_function(graph: Graph) -> Callable[..., Tensor]:
    """A graph of one result and no states."""
    return lambda *inputs: run(graph, *inputs)[0]


class Call:
    """One call of a graph, computed a node at a time. States that `states` lacks start as zeros."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Tensor], states: MutableMapping[State, Tensor], number: int = 0
    ) -> None:
        self.values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
        self.inputs, self.states = inputs, states
        self.number = number  # among calls that are computed together
        self._outputs, self._sizes = graph.outputs, graph.sizes_of(inputs)

    def reaches(self, node: Node) -> bool:
        """Whether this call takes the branches that `node` lies in."""
        return all(bool(self.values[condition.predicate]) == condition.holds for condition in node.when)

    def compute(self, node: Node, fixed: Callable[[Node], Tensor] = fold) -> None:
        def resolve(arg: Any) -> Any:
            if isinstance(arg, Node):
                return fixed(arg) if arg.fixed else self.values[arg]
            if isinstance(arg, State):
                return self.states[arg] if arg in self.states else torch.zeros(arg.shape, dtype=arg.dtype)
            return dims.evaluate(arg, self._sizes)

        if node.op is ops.cond:  # only the branch that ran has values
            predicate, if_true, if_false = node.args
            self.values[node] = mapped(resolve, ops.cond(resolve(predicate), if_true, if_false))
        elif node.op is ops.hold:
            state, new, is_new = node.args
            self.values[node] = resolve(ops.hold(state, new, resolve(is_new)))
        elif node.op is ops.mix:
            choices, weights, results = node.args
            self.values[node] = ops.mix(resolve(choices), resolve(weights), [*map(self.values.get, results)])
        elif node.op is ops.take:
            self.give_rows(node, ops.take(*mapped(resolve, node.args)))
        elif node.op == aten.embedding.default and node.args[0].fixed and fixed is fold:  # only the rows that it needs
            ids = resolve(node.args[1])
            self.values[node] = fold_rows(node.args[0], ids.flatten()).reshape(*ids.shape, -1)
        else:
            self.values[node] = _apply(node, *mapped(resolve, node.args), **mapped(resolve, node.kwargs))
        if state := ops.written_state(node.op, node.args):
            self.states[state] = self.values[node]

    def give_rows(self, take: Node, rows: Tensor) -> None:
        """An expert's input, which the shapes of its other nodes follow."""
        self.values[take], self._sizes[dims.ROUTED] = rows, rows.shape[0]

    def release(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.values.pop(node, None)

    def results(self, fixed: Callable[[Node], Tensor] = fold) -> list[Tensor]:
        return [fixed(node) if node.fixed else self.values[node] for node in self._outputs]


def reaching(calls: Sequence[Call], node: Node) -> list[Call]:
    return [call for call in calls if call.reaches(node)]
