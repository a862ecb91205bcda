"""Attention, a key-value head at a time: the scores stay small, and a head's filled slots are read where they lie."""

import sympy
import torch

from etkit.graph import dims, ops
from etkit.graph.dims import LENGTH, Dim
from etkit.graph.ir import Node
from etkit.lower.xnnpack import nodes
from etkit.lower.xnnpack.lowering import START, Lowering
from etkit.lower.xnnpack.method import Value

_SWAP_HEADS = (0, 2, 1, 3)  # [B, S, heads, size] to [B, heads, S, size], and back


def attend(
    lowering: Lowering, node: Node, query: Node, keys: Node, values: Node, mask: Node | None, softcap: float | None,
    is_windowed: bool,
) -> Value:  # fmt: skip
    method, kv_heads, queries = lowering.method, keys.shape[1], lowering.value(query)
    _, length, heads, size = query.shape
    group = heads // kv_heads
    visible = lowering.once(mask, lambda: _cut_mask(lowering, mask, keys)) if mask else None

    def one_head(rows: Value, head: int, mask: Value | None) -> Value:
        scores = nodes.matmul(method, rows, _head(lowering, keys, head), transpose_right=True)
        if softcap:
            scores = nodes.unary(method, "Tanh", nodes.binary(method, "Multiply", scores, 1 / softcap))
            scores = nodes.binary(method, "Multiply", scores, softcap)
        if mask:
            scores = nodes.binary(method, "Add", scores, mask)
        return nodes.matmul(method, nodes.unary(method, "Softmax", scores), _head(lowering, values, head))

    def many_tokens() -> Value:
        by_head = nodes.permute(method, queries, _SWAP_HEADS)
        results = [one_head(nodes.narrow(method, by_head, 1, h * group, group), h, visible) for h in range(kv_heads)]
        return nodes.permute(method, nodes.concatenate(method, results, 1), _SWAP_HEADS)

    def one_token(output: Value) -> None:
        """A group's heads become the rows of one product, and slicing and joining them is free."""
        for head in range(kv_heads):
            rows = method.view(queries, (1, 1, group, size), head * group * size)
            result = one_head(rows, head, visible if is_windowed else None)
            method.redirect(result, method.view(output, result.shape, head * group * node.shape[3]))

    if keys.op is not ops.store:
        return many_tokens()
    method.flush()
    output = Value(node.shape, node.dtype)
    if not dims.is_dynamic(length):
        one_token(output)
        method.flush()
        return output
    with method.only_if("gt", length, 1):
        method.redirect(many_tokens(), output)
    with method.only_if("eq", length, 1):
        method.resize(output)
        one_token(output)
    return output


def _head(lowering: Lowering, source: Node, head: int) -> Value:
    method, value = lowering.method, lowering.value(source)
    if source.op is not ops.store:
        return nodes.narrow(method, value, 1, head, 1)
    slots, size = source.shape[2:]
    return nodes.convert(
        method, method.view(value, (1, 1, _filled(lowering, source), size), head * slots * size), torch.float32
    )


def _cut_mask(lowering: Lowering, mask: Node, keys: Node) -> Value:
    filled = _filled(lowering, keys)
    output = Value((*mask.shape[:3], filled), mask.dtype)
    return lowering.method.kernel("aten::slice_copy.Tensor_out", lowering.value(mask), 3, 0, filled, 1, out=output)


def _filled(lowering: Lowering, cache: Node) -> Dim:
    """How many of a cache's slots hold a key once this call's are written."""
    method, slots = lowering.method, cache.shape[2]
    symbol = sympy.Symbol(f"filled_{slots}", integer=True, positive=True)
    if symbol not in method.symbols:
        method.symbols[symbol], method.bounds[symbol] = method.scalar(sympy.Min(START + LENGTH, slots)), slots
    return symbol
