"""Linear layers and embedding tables, in the scheme that the quantization plan gives each."""

from typing import Any

import torch

from etkit.graph.evaluate import fold
from etkit.graph.ir import Node
from etkit.lower.xnnpack import nodes
from etkit.lower.xnnpack.lowering import Lowering
from etkit.lower.xnnpack.method import Value
from etkit.quantize.schemes import Quantized


def linear(lowering: Lowering, node: Node, x: Node, weight: Node, bias: Node | None = None) -> Value | None:
    if not weight.fixed or not (bias is None or bias.fixed):
        return None
    method, matrix, value = lowering.method, lowering.quantization.matrix(node), lowering.value(x)
    if isinstance(matrix, Quantized):
        # Quantized rows can't leave their delegate, so only layers within one delegate share them.
        rows = lowering.once(("rows", x, len(method.steps)), lambda: nodes.quantize_rows(method, value))
        value = rows if method.is_pending(rows) else nodes.quantize_rows(method, value)
    return nodes.linear(method, value, matrix, None if bias is None else fold(bias))


def embedding(lowering: Lowering, node: Node, table: Node, indices: Node, *options: Any) -> Value | None:
    """A quantized table is looked up in XNNPACK's own layout, so that a tied head can use the same bytes."""
    if not table.fixed:
        return None
    method, matrix = lowering.method, lowering.quantization.matrix(node)

    def rows_of(tensor: torch.Tensor) -> Value:
        shape = (*indices.shape, tensor.shape[1])
        args = method.constant(tensor), lowering.value(indices), -1, False, False
        rows = method.kernel("aten::embedding.out", *args, out=Value(shape, tensor.dtype))
        if tensor.dtype == torch.float32:
            return rows
        return method.kernel("aten::_to_copy.out", rows, False, None, out=Value(shape, torch.float32))

    if not isinstance(matrix, Quantized):
        return rows_of(matrix)
    groups = matrix.scales.shape[1]
    levels, scales = rows_of(matrix.data), method.view(rows_of(matrix.scales), (*indices.shape, groups, 1))
    if matrix.scheme.bits == 4:
        pairs = method.view(levels, (*levels.shape, 1))
        high = nodes.unary(method, "Floor", nodes.binary(method, "Multiply", pairs, 1 / 16))
        low = nodes.binary(method, "Subtract", pairs, nodes.binary(method, "Multiply", high, 16))
        levels = nodes.binary(method, "Subtract", nodes.concatenate(method, [low, high], len(levels.shape)), 8)
    grouped = nodes.reshape(method, levels, (*indices.shape, groups, node.shape[-1] // groups))
    return nodes.reshape(method, nodes.binary(method, "Multiply", grouped, scales), node.shape)
