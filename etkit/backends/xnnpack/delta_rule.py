"""The gated delta rule. The stock kernel is slow for many tokens, so whole chunks of them become matrix products.

Within a chunk, what each token writes to the state solves a triangular system (Yang et al. 2024).
"""

import functools

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.functions import Mod

from etkit.backends.xnnpack import nodes
from etkit.backends.xnnpack.cache import SWAP_HEADS
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Method, Value
from etkit.graph import dims
from etkit.graph.dims import LENGTH
from etkit.graph.ir import Node

_CHUNK = 32
_REST = sympy.Symbol("rest", integer=True, positive=True)  # the tokens after the last whole chunk


def delta_rule(lowering: Lowering, node: Node, state: Node, *inputs: Node) -> tuple[Value, Value]:
    method, (_, heads, length, size) = lowering.method, inputs[2].shape
    # By token, so that a chunk is a view. `memory` is the copy that was recalled, and is updated in place.
    by_token = [_by_token(lowering, source) for source in inputs]
    memory, output = lowering.value(state), Value((1, length, heads, size), torch.float32)
    method.flush()
    method.resize(output)
    longest = dims.evaluate(length, method.bounds)
    for start in range(0, longest - _CHUNK + 1, _CHUNK):
        with method.only_if("ge", length, start + _CHUNK):
            *parts, result = (_chunk_of(method, value, start) for value in (*by_token, output))
            _chunk(method, memory, result, *parts)
    if _REST not in method.symbols:
        method.symbols[_REST], method.bounds[_REST] = method.scalar(Mod(length, _CHUNK)), _CHUNK - 1
    with method.only_if("gt", _REST, 0):
        _rest(method, memory, output, by_token)
    return nodes.permute(method, output, SWAP_HEADS), memory


def _by_token(lowering: Lowering, source: Node) -> Value:
    """[1, heads, S, ...] as [1, S, heads, ...]."""
    order = SWAP_HEADS[: len(source.shape)]
    if source.op == torch.ops.aten.permute.default and source.args[1] == order:
        return lowering.value(source.args[0])
    return nodes.permute(lowering.method, lowering.value(source), order)


def _chunk_of(method: Method, value: Value, start: int) -> Value:
    heads, size = (*value.shape, 1)[2:4]
    return method.view(value, (_CHUNK, heads, size), start * heads * size)


def _rest(method: Method, memory: Value, output: Value, by_token: list[Value]) -> None:
    start, inputs = LENGTH - _REST, []
    for value in by_token:
        tail = Value((1, _REST, *value.shape[2:]), value.dtype)
        method.kernel("aten::slice_copy.Tensor_out", value, 1, start, LENGTH, 1, out=tail)
        inputs.append(tail)
    inputs = [nodes.permute(method, tail, SWAP_HEADS[: len(tail.shape)]) for tail in inputs]
    rows, after = Value(inputs[2].shape, torch.float32), Value(memory.shape, torch.float32)
    method.kernel("llama::gated_delta_rule.out", *inputs, memory, out=(rows, after))
    method.copy(after, memory)
    unused = Value((1,), torch.float32)
    method.kernel("llama::update_cache.out", nodes.permute(method, rows, SWAP_HEADS), output, start, out=unused)


def _chunk(method: Method, memory: Value, result: Value, *inputs: Value) -> None:
    """Shapes are [heads, tokens, ...] here."""
    times, plus, minus = (functools.partial(nodes.binary, method, kind) for kind in ("Multiply", "Add", "Subtract"))
    product, constant = functools.partial(nodes.matmul, method), method.constant
    state = method.view(memory, memory.shape[1:])
    query, key, value, decay, beta = (nodes.permute(method, part, (1, 0, 2)) for part in inputs)
    heads, token = query.shape[0], torch.arange(_CHUNK)
    is_seen = token[:, None] >= token

    logs = nodes.reshape(
        method, nodes.unary(method, "Log", nodes.binary(method, "Maximum", decay, 1e-30)), (heads, _CHUNK)
    )

    def decays(spans: Tensor, shape: tuple[int, ...]) -> Value:
        """The product of the decays in each span. A difference of running sums would lose the small ones."""
        sums = nodes.linear(method, logs, spans.float().reshape(-1, _CHUNK))
        return nodes.reshape(method, nodes.unary(method, "Exp", sums), (heads, *shape))

    from_start, to_end = decays(is_seen, (_CHUNK, 1)), decays(~is_seen, (_CHUNK, 1))
    between = times(decays(is_seen[:, None] & ~is_seen, (_CHUNK, _CHUNK)), constant(is_seen.float()))
    both = nodes.concatenate(method, [query, key], 1)
    recalled, overlaps = product(both, state), product(both, key, True)

    def halves(stacked: Value, factor: Value) -> list[Value]:
        return [times(nodes.narrow(method, stacked, 1, start, _CHUNK), factor) for start in (0, _CHUNK)]

    (answer, expected), (attention, conflict) = halves(recalled, from_start), halves(overlaps, between)
    written = product(_inverse(method, times(conflict, beta)), times(minus(value, expected), beta))
    method.redirect(nodes.permute(method, plus(answer, product(attention, written)), (1, 0, 2)), result)
    news = product(nodes.permute(method, times(key, to_end), (0, 2, 1)), written)
    kept = times(state, decays(torch.ones(_CHUNK), (1, 1)))
    method.redirect(plus(kept, news), Value(state.shape, state.dtype, state.base))  # the same memory, as an output


def _inverse(method: Method, lower: Value) -> Value:
    """Of the identity plus what `lower` has under its diagonal, by blocks that double: a power series overflows."""
    row, column = torch.arange(_CHUNK)[:, None], torch.arange(_CHUNK)
    inverse, size = method.constant(torch.eye(_CHUNK)), 1
    while size < _CHUNK:
        joins = (row // size == column // size + 1) & (row // (2 * size) == column // (2 * size))
        corner = nodes.binary(method, "Multiply", lower, method.constant(joins.float()))
        if size > 1:
            corner = nodes.matmul(method, nodes.matmul(method, inverse, corner), inverse)
        inverse, size = nodes.binary(method, "Subtract", inverse, corner), 2 * size
    return inverse
