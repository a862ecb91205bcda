"""Recurrent and held states: tensors of the arena that are written in place."""

import torch

from etkit.backends.xnnpack import nodes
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


def hold(lowering: Lowering, node: Node, state: State, new: Node, is_new: Node) -> Value:
    method = lowering.method
    dtype = torch.float16 if state in lowering.quantization.half_caches else state.dtype
    held = Value(state.shape, dtype, persistent=True)
    with lowering.only_when(new.when):
        if dtype == state.dtype:
            method.copy(lowering.value(new), held)
        else:
            method.redirect(nodes.convert(method, lowering.value(new), dtype), held)
            lowering.rounded[node] = (held,)
    return held
