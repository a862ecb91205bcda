"""Recurrent states: tensors of the arena that are written in place."""

from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Value
from etkit.graph.ir import Node, State


def recall(lowering: Lowering, node: Node, state: State, position: Node) -> Value:
    method, value = lowering.method, lowering.state(state)
    with method.only_if("eq", lowering.start(position), 0):
        method.kernel("aten::zeros.out", state.shape, out=value)
    return method.copy(value, Value(state.shape, state.dtype))


def keep(lowering: Lowering, node: Node, state: State, new: Node) -> Value:
    return lowering.method.copy(lowering.value(new), lowering.state(state))
