"""Caches and recurrent states: tensors of the arena that are written in place."""

import torch

from etkit.graph.ir import Node, State
from etkit.lower.xnnpack import nodes
from etkit.lower.xnnpack.lowering import Lowering
from etkit.lower.xnnpack.method import Value


def store(lowering: Lowering, node: Node, state: State, new: Node, position: Node, slot: Node) -> Value:
    """A head's slots lie together, so that attention can read the filled ones where they are."""
    method, start = lowering.method, lowering.start(position)
    cache = lowering.state(state)

    def converted(write: Node) -> Value:
        source, dtype = lowering.value(write.args[1]), lowering.state(write.args[0]).dtype
        return lowering.once(("converted", write), lambda: nodes.convert(method, source, dtype))

    # Keys and values are both converted before the first write closes the delegate.
    pair = {write: converted(write) for write in lowering.users[node][0].args[1:3]}
    if cache.dtype != state.dtype:
        lowering.rounded[node] = (pair[node],)
    _, heads, slots, size = state.shape
    length = new.shape[2]
    args = method.view(pair[node], (heads, length, 1, size)), method.view(cache, (heads, slots, 1, size))
    unused = Value((1,), cache.dtype)
    if state.kind == "ring":
        repeat = lambda: method.kernel(  # noqa: E731
            "aten::repeat.out", lowering.value(slot), [heads, 1], out=Value((heads, length), torch.int64)
        )
        method.kernel(
            "llama::update_cache_with_indices.out", *args, 0, lowering.once((slot, heads), repeat), out=unused
        )
    else:
        method.kernel("llama::update_cache.out", *args, start, out=unused)
    return cache


def recall(lowering: Lowering, node: Node, state: State, position: Node) -> Value:
    method, value = lowering.method, lowering.state(state)
    with method.only_if("eq", lowering.start(position), 0):
        method.kernel("aten::zeros.out", state.shape, out=value)
    return _copy(lowering, value, Value(state.shape, state.dtype))


def keep(lowering: Lowering, node: Node, state: State, new: Node) -> Value:
    return _copy(lowering, lowering.value(new), lowering.state(state))


def _copy(lowering: Lowering, source: Value, target: Value) -> Value:
    return lowering.method.kernel("aten::clone.out", source, None, out=target)


def delta_rule(lowering: Lowering, node: Node, state: Node, *inputs: Node) -> Value:
    method, value = lowering.method, inputs[2]
    results = Value(value.shape, torch.float32), Value(state.shape, torch.float32)
    method.kernel("llama::gated_delta_rule.out", *map(lowering.value, (*inputs, state)), out=results)
    # The graph slices the two results out of one tensor. They are handed over as they are instead.
    for user in lowering.users[node]:
        lowering.values[user] = results[user.args[2] != 0]
    return results[0]
