"""Attention, a key-value head at a time: its scores stay in the processor's cache, and the KV cache is never copied."""

import os

import sympy
import torch

from etkit.graph import dims, ops
from etkit.graph.dims import LENGTH, Dim
from etkit.graph.ir import Node
from etkit.lower.xnnpack import nodes
from etkit.lower.xnnpack.lowering import START, Lowering
from etkit.lower.xnnpack.method import Value


def attend(
    lowering: Lowering, node: Node, query: Node, keys: Node, values: Node, mask: Node | None, scale: float,
    softcap: float | None,
) -> Value:  # fmt: skip
    method = lowering.method
    batch, heads, length, size = query.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    filled = _filled(lowering, keys) if keys.op is ops.store else None
    mask_value = None
    if mask is not None:
        shape = (*mask.shape[:3], filled)
        args = lowering.value(mask), 3, 0, filled, 1
        mask_value = lowering.once(
            mask, lambda: method.kernel("aten::slice_copy.Tensor_out", *args, out=Value(shape, mask.dtype))
        )

    def head_of(source: Node, head: int) -> Value:
        if filled is None:
            return nodes.narrow(method, lowering.value(source), 1, head, 1)
        slots, width = source.shape[2:]
        return nodes.convert(
            method, method.view(lowering.value(source), (1, 1, filled, width), head * slots * width), torch.float32
        )

    mode = os.environ.get("ATT", "plain")
    q = lowering.value(query)
    out = Value(node.shape, node.dtype)

    def general() -> Value:
        scaled = nodes.binary(method, "Multiply", q, scale / (softcap or 1))
        results = []
        for head in range(kv_heads):
            scores = nodes.matmul(
                method, nodes.narrow(method, scaled, 1, head * group, group), head_of(keys, head), True
            )
            if softcap:
                scores = nodes.binary(method, "Multiply", nodes.unary(method, "Tanh", scores), softcap)
            if mask_value:
                scores = nodes.binary(method, "Add", scores, mask_value)
            results.append(nodes.matmul(method, nodes.unary(method, "Softmax", scores), head_of(values, head)))
        return nodes.concatenate(method, results, 1)

    if mode == "plain" or filled is None:
        return general()
    with method.only_if("gt", LENGTH, 1):
        method.xnn("Copy", {"input_id": general()}, Value(node.shape, node.dtype, out))
    with method.only_if("eq", LENGTH, 1):
        method.kernel("aten::empty.out", [1, heads, 1, size], None, out=out)
        if mode == "sdpa":
            slots = keys.shape[2]
            method.kernel(
                "llama::custom_sdpa.out",
                method.view(q, (kv_heads, group, 1, size)),
                method.view(lowering.value(keys), (kv_heads, slots, 1, size)),
                method.view(lowering.value(values), (kv_heads, slots, 1, size)),
                filled - group,
                None,
                0.0,
                False,
                scale,
                out=method.view(out, (kv_heads, group, 1, size)),
            )
        else:
            for head in range(kv_heads):
                qh = nodes.binary(method, "Multiply", method.view(q, (1, 1, group, size), head * group * size), scale)
                if mode == "left":
                    scores = nodes.permute(method, nodes.matmul(method, head_of(keys, head), qh, True), (0, 1, 3, 2))
                else:
                    scores = nodes.matmul(method, qh, head_of(keys, head), True)
                p = nodes.unary(method, "Softmax", scores)
                method.xnn(
                    "BatchMatrixMultiply",
                    {"input1_id": p, "input2_id": head_of(values, head)},
                    method.view(out, (1, 1, group, size), head * group * size),
                )
    return out


def _filled(lowering: Lowering, cache: Node) -> Dim:
    """How many of a cache's slots hold a key once this call's are written."""
    method, slots = lowering.method, cache.shape[2]
    symbol = sympy.Symbol(f"filled_{slots}", integer=True, positive=True)
    if symbol not in method.symbols:
        method.symbols[symbol], method.bounds[symbol] = method.scalar(sympy.Min(START + LENGTH, slots)), slots
    return symbol
