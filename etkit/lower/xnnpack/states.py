"""Recurrent states: tensors of the arena that are written in place."""

from etkit.graph.ir import Node, State
from etkit.lower.xnnpack.lowering import Lowering
from etkit.lower.xnnpack.method import Value


def recall(lowering: Lowering, node: Node, state: State, position: Node) -> Value:
    method, value = lowering.method, lowering.state(state)
    with method.only_if("eq", lowering.start(position), 0):
        method.kernel("aten::zeros.out", state.shape, out=value)
    return _copy(lowering, value, Value(state.shape, state.dtype))


def keep(lowering: Lowering, node: Node, state: State, new: Node) -> Value:
    return _copy(lowering, lowering.value(new), lowering.state(state))


def _copy(lowering: Lowering, source: Value, target: Value) -> Value:
    return lowering.method.kernel("aten::clone.out", source, None, out=target)
