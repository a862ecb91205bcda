"""Attention. Many tokens take a key-value head at a time, so the scores stay small; a few take all at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etkit.backends.xnnpack import cache, nodes
from etkit.backends.xnnpack.cache import SWAP_HEADS
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Method, Value
from etkit.graph import dims, ops
from etkit.graph.dims import KEPT, LENGTH, Dim, Shape
from etkit.graph.ir import Node
from etkit.quantize.ranges import HalfAttention

aten: Any = torch.ops.aten
_SCORES_AT_ONCE = 1 << 17  # that stay in the processor's cache


@dataclass
class _Operands:
    queries: Value  # [B, S, heads, size], still to be multiplied by `scale`
    scale: float
    keys: Value  # [B, heads, S, size], or a cache's blocks in use
    values: Value
    mask: Value | None
    softcap: float | None
    bias: Value | None = None  # [1, heads, 1 or S, slots]
    sinks: Value | None = None  # [1, heads, S, 1]


def attend(
    lowering: Lowering, node: Node, query: Node, keys: Node, values: Node, mask: Node | None, softcap: float | None,
    bias: Node | None, sinks: Node | None,
) -> Value:  # fmt: skip
    method, length, scale = lowering.method, query.shape[1], 1.0
    if keys.op is not ops.store:
        tensors = [lowering.value(source) for source in (query, keys, values)]
        given = _Operands(tensors[0], scale, tensors[1], tensors[2], lowering.value(mask) if mask else None, softcap)
        if keys.op is not ops.hold:
            return _over_whole(method, given, node.shape)
        result = _over_held(method, given, lowering.quantization.half_attention.get(node))
        if node in lowering.quantization.half_attention:
            lowering.rounded[node] = (result,)
        return result
    assert mask is not None
    if query.op == aten.mul.Tensor and isinstance(query.args[1], float):  # one product serves this and float16's scale
        query, scale = query.args
    visible = lowering.once(mask, lambda: cache.mask_in_use(lowering, mask, keys))
    blocks = cache.in_use(lowering, keys), cache.in_use(lowering, values)
    operands = _Operands(
        lowering.value(query), scale, *blocks, visible, softcap, sinks=lowering.value(sinks) if sinks else None
    )
    if bias:
        operands.bias = lowering.once(bias, lambda: cache.mask_in_use(lowering, bias, keys))
    half = lowering.quantization.half_attention.get(node)
    shares = _shares(lowering, blocks[0].shape[0], 1 / half.boost if half else 1.0)
    method.flush()
    output = Value(node.shape, node.dtype)
    if half:
        lowering.rounded[node] = (output,)
    if not dims.is_dynamic(length):
        _few_tokens(method, operands, half, shares, output, 1)
        method.flush()
        return output
    kept = KEPT if KEPT in method.symbols else 1
    if length != kept:
        with method.only_if("gt", length, kept):
            method.redirect(_many_tokens(method, operands, True), output)
    with method.only_if("eq", length, 1):
        method.resize(output)
        _few_tokens(method, operands, half, shares, output, 1)
    if kept != 1:  # a draft takes the same arithmetic as one token, so that its logits are the same
        with method.only_if("gt", kept, 1):
            _few_tokens(method, operands, half, shares, output, KEPT)
    return output


def _shares(lowering: Lowering, blocks: Dim, share: float) -> Value:
    """The row that adds up the blocks' results."""
    row = Value((1, 1, blocks), torch.float32)
    return lowering.once((blocks, share), lambda: lowering.method.kernel("aten::full.out", row.shape, share, out=row))


def _scaled(method: Method, x: Value, factor: float) -> Value:
    return x if factor == 1 else nodes.binary(method, "Multiply", x, factor)


def _weights(
    method: Method, scores: Value, addends: Sequence[Value | None], softcap: float | None, factor: float = 1,
    sinks: Value | None = None,
) -> Value:  # fmt: skip
    """The softmax of `scores` times `factor`, plus `addends`. `sinks` are further columns."""
    if softcap:
        scores, factor = nodes.unary(method, "Tanh", _scaled(method, scores, factor / softcap)), softcap
    scores = _scaled(method, scores, factor)
    for addend in filter(None, addends):
        scores = nodes.binary(method, "Add", scores, addend)
    if sinks:
        scores = nodes.concatenate(method, [scores, sinks], len(scores.shape) - 1)
    return nodes.unary(method, "Softmax", scores)


def _many_tokens(method: Method, given: _Operands, is_cached: bool) -> Value:
    kv_heads, results = given.keys.shape[1], []
    group = given.queries.shape[2] // kv_heads
    by_head = nodes.permute(method, _scaled(method, given.queries, given.scale), SWAP_HEADS)

    def of_head(source: Value, head: int) -> Value:
        rows = nodes.convert(method, nodes.narrow(method, source, 1, head, 1), torch.float32)
        blocks, _, block, size = rows.shape
        return nodes.reshape(method, rows, (1, 1, blocks * block, size)) if is_cached else rows

    for head in range(kv_heads):
        rows = nodes.narrow(method, by_head, 1, head * group, group)
        scores = nodes.matmul(method, rows, of_head(given.keys, head), transpose_right=True)
        bias, sinks = (x and nodes.narrow(method, x, 1, head * group, group) for x in (given.bias, given.sinks))
        values = of_head(given.values, head)
        if sinks:
            values = nodes.concatenate(method, [values, method.constant(torch.zeros(1, 1, 1, values.shape[3]))], 2)
        weights = _weights(method, scores, [bias, given.mask], given.softcap, sinks=sinks)
        results.append(nodes.matmul(method, weights, values))
    return nodes.permute(method, nodes.concatenate(method, results, 1), SWAP_HEADS)


def _all_heads(method: Method, given: _Operands) -> Value:
    scores = nodes.matmul(method, nodes.permute(method, given.queries, SWAP_HEADS), given.keys, transpose_right=True)
    by_head = nodes.matmul(method, _weights(method, scores, [given.mask], given.softcap), given.values)
    return nodes.permute(method, by_head, SWAP_HEADS)


def _over_whole(method: Method, given: _Operands, shape: Shape) -> Value:
    """Without a cache. For a short input a node costs more than its arithmetic, so all heads go at once."""
    _, length, heads, _ = given.queries.shape
    if dims.is_dynamic(heads):  # each token attends over vectors of its own
        return _all_heads(method, given)
    if length != LENGTH or given.keys.shape[:3] != (1, heads, length):
        return _many_tokens(method, given, False)
    output = Value(shape, torch.float32)
    longest = math.isqrt(_SCORES_AT_ONCE // heads)
    with method.only_if("le", length, longest):
        method.redirect(_all_heads(method, given), output)
    with method.only_if("gt", length, longest):
        method.redirect(_many_tokens(method, given, False), output)
    return output


def _over_held(method: Method, given: _Operands, half: HalfAttention | None) -> Value:
    """One token, over keys and values that are all in use. As in a cache, a float16 product adds up one block only."""
    _, heads, slots, size = given.values.shape
    assert given.queries.shape[:3] == (1, 1, heads)
    block = max(count for count in range(1, cache.BLOCK + 1) if slots % count == 0)
    dtype, shrink, boost = (torch.float16, half.shrink, half.boost) if half else (torch.float32, 1, 1)
    blocks = slots // block
    values = nodes.convert(method, method.view(given.values, (heads, blocks, block, size)), dtype)
    queries = nodes.reshape(method, given.queries, (1, heads, 1, given.keys.shape[3]))
    queries = nodes.convert(method, _scaled(method, queries, 1 / shrink), dtype)
    scores = nodes.matmul(method, queries, nodes.convert(method, given.keys, dtype), transpose_right=True)
    weights = _weights(method, nodes.convert(method, scores, torch.float32), [], given.softcap, shrink)
    weights = nodes.convert(method, _scaled(method, weights, boost), dtype)
    parts = nodes.matmul(method, nodes.reshape(method, weights, (heads, blocks, 1, block)), values)
    parts = nodes.reshape(method, nodes.convert(method, parts, torch.float32), (heads, blocks, size))
    result = nodes.matmul(method, method.constant(torch.full((1, 1, blocks), 1 / boost)), parts)
    return nodes.reshape(method, result, (1, 1, heads, size))


def _few_tokens(
    method: Method, given: _Operands, half: HalfAttention | None, shares: Value, output: Value, count: Dim
) -> None:
    """A group's heads, for each token, are the rows of a product with each block. Softmax and sums are in float32."""
    (blocks, kv_heads, block, size), heads = given.keys.shape, given.queries.shape[2]
    rows, slots, value_size = heads // kv_heads * count, blocks * block, given.values.shape[3]
    dtype, shrink, boost = (torch.float16, half.shrink, half.boost) if half else (torch.float32, 1, 1)
    assert given.mask is not None
    queries = method.view(given.queries, (count, heads, size))
    result = method.view(output, (1, 1, heads * value_size)) if count == 1 else None
    mask = method.view(given.mask, (1, count, slots))
    bias = given.bias and method.view(given.bias, (heads, 1 if given.bias.shape[2] == 1 else count, slots))
    sinks = given.sinks and method.view(given.sinks, (heads, count, 1))

    def product(left: Value, right: Value, transpose_right: bool = False) -> Value:
        return nodes.matmul(method, left, nodes.convert(method, right, dtype), transpose_right)

    queries = queries if count == 1 else nodes.permute(method, queries, (1, 0, 2))
    queries = _scaled(method, nodes.reshape(method, queries, (1, kv_heads, rows, size)), given.scale / shrink)
    scores = product(nodes.convert(method, queries, dtype), given.keys, transpose_right=True)
    scores = nodes.reshape(method, nodes.permute(method, scores, (1, 2, 0, 3)), (heads, count, slots))
    if sinks:  # they begin one more block, whose weights are then left out
        sinks = nodes.binary(method, "Add", sinks, method.constant(torch.tensor([0] + [-1e30] * (block - 1))))
    weights = _weights(method, nodes.convert(method, scores, torch.float32), [bias, mask], given.softcap, shrink, sinks)
    weights = nodes.convert(method, _scaled(method, weights, boost), dtype)
    weights = nodes.reshape(method, weights, (kv_heads, rows, blocks + 1 if sinks else blocks, block))
    weights = nodes.permute(method, weights, (2, 0, 1, 3))
    if sinks:
        weights = method.view(weights, (blocks, kv_heads, rows, block))
    parts = nodes.convert(method, product(weights, given.values), torch.float32)
    by_head = nodes.matmul(method, shares, nodes.reshape(method, parts, (1, blocks, heads * count * value_size)))
    if result:
        method.redirect(by_head, result)
    else:
        by_head = nodes.reshape(method, by_head, (1, heads, count, value_size))
        method.redirect(nodes.permute(method, by_head, SWAP_HEADS), output)
