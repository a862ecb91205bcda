"""A recurrence that takes one token at a time: a loop in the method, around the steps for one token."""

import math
from collections.abc import Callable, Sequence

import sympy
import torch

from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Value
from etkit.graph import dims, ops
from etkit.graph.ir import Node, Several, TensorType
from etkit.graph.trace import trace

_TOKEN = sympy.Symbol("token", integer=True, nonnegative=True)


def scan(
    lower: Callable[[Lowering, Node], None], lowering: Lowering, node: Several, token_step: ops.TokenStep, state: Node,
    sequences: Sequence[Node], shared: Sequence[Node],
) -> tuple[Value, Value]:  # fmt: skip
    """`lower` adds a node's steps."""
    method, (length, *row) = lowering.method, node.results[0].shape
    tokens = [TensorType((1, *sequence.shape[1:]), sequence.dtype) for sequence in sequences]
    body = trace(token_step, [state.type, *tokens, *(source.type for source in shared)], {}, torch.nn.Module())
    lowering.users |= body.users()

    memory = lowering.value(state)  # the copy that was recalled, which is updated in place
    wholes, others = [*map(lowering.value, sequences)], [*map(lowering.value, shared)]
    outputs = Value((1, dims.evaluate(length, method.bounds), 1, math.prod(row)), node.dtype)
    with method.repeated(length, _TOKEN):
        parts = [Value(token.shape, token.dtype) for token in tokens]
        for whole, part in zip(wholes, parts, strict=True):
            method.kernel("aten::slice_copy.Tensor_out", whole, 0, _TOKEN, _TOKEN + 1, 1, out=part)
        lowering.values |= dict(zip(body.inputs, [memory, *parts, *others], strict=True))
        for inner in body.nodes:
            lower(lowering, inner)
        output, after = map(lowering.value, body.outputs)
        output = method.view(output, (1, 1, *outputs.shape[2:]))
        method.kernel("llama::update_cache.out", output, outputs, _TOKEN, out=Value((1,), node.dtype))
        method.copy(after, memory)
    return method.view(outputs, node.results[0].shape), memory
