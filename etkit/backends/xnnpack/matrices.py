"""Linear layers and embedding tables, in the scheme that the quantization plan gives each."""

from typing import Any

import torch

from etkit.backends.xnnpack import nodes
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Method, Value
from etkit.graph.evaluate import fold
from etkit.graph.ir import Node
from etkit.graph.patterns import bias_of
from etkit.quantize.schemes import FLOAT, Quantized
from etkit.quantize.vocabulary import is_frequent_part

_SHORTEST_PART, _MOST_PARTS = 128, 8


def linear(lowering: Lowering, node: Node, x: Node, weight: Node, bias: Node | None = None) -> Value | None:
    if not _has_fixed_weights(node):
        return None
    method, plan, value = lowering.method, lowering.quantization, lowering.value(x)
    method.flush_if_heavy()
    if plan.bits == FLOAT.bits and lowering.is_decoder and node is not lowering.head:
        return _in_parts(method, value, fold(weight), _bias([node]))
    if plan.scheme(node) == FLOAT:
        return nodes.linear(method, value, plan.matrix(node), _bias([node]))
    readers = [user for user in lowering.users[x] if user.op == node.op and user.when == node.when]
    layers = [layer for layer in readers if _has_fixed_weights(layer) and plan.scheme(layer) != FLOAT]
    if node.when and (parts := _parts_read(lowering, node)):
        return _part_by_part(lowering, node, parts)
    if node.when:  # the others may come much later, and their results would have to wait
        layers = [node]
    is_of_one_head = len(x.shape) == 4 and x.shape[2] == 1  # too small for a delegate of its own
    if lowering.is_decoder and not (node.when or is_of_one_head):
        _fused(lowering, x, layers)
    else:
        rows = nodes.quantize_rows(method, value)
        lowering.values |= {layer: nodes.linear(method, rows, plan.matrix(layer), _bias([layer])) for layer in layers}
    return lowering.values[node]


def _fused(lowering: Lowering, x: Node, layers: list[Node]) -> None:
    """For one token, overheads count. Layers with one input become one product, in a delegate of their own.

    The delegates between them then hold no weights, so all layers share them and they stay in the processor's cache.
    """
    method, plan = lowering.method, lowering.quantization
    lowering.values[x] = nodes.finished(method, lowering.value(x))
    rows, products = nodes.quantize_rows(method, lowering.values[x]), []
    # The parts of a head stay apart, so that they can share their bytes with the parts of the table.
    groups = {layer: (plan.scheme(layer), is_frequent_part(layer.args[1])) for layer in layers}
    for group in dict.fromkeys(groups.values()):
        fused = [layer for layer in layers if groups[layer] == group]
        products.append((fused, nodes.linear(method, rows, _stacked([*map(plan.matrix, fused)]), _bias(fused))))
    method.flush()
    for fused, product in products:
        start = 0
        for layer in fused:
            lowering.values[layer] = nodes.narrow(method, product, len(layer.shape) - 1, start, layer.shape[-1])
            start += layer.shape[-1]


def _parts_read(lowering: Lowering, node: Node) -> list[Node]:
    """The slices into which a layer's result is cut, if nothing else reads it: an expert's gate and its other half."""
    parts, end = lowering.users[node], 0
    for part in parts:
        if part.op != torch.ops.aten.slice.Tensor or part.args[1:] != (1, end, end + part.shape[-1], 1):
            return []
        end += part.shape[-1]
    return parts if end == node.shape[-1] and len(node.shape) == 2 else []


def _part_by_part(lowering: Lowering, node: Node, parts: list[Node]) -> Value:
    """A product for each part, as slices would be copies. Only a probe needs the whole."""
    method, matrix, bias = lowering.method, lowering.quantization.matrix(node), _bias([node])
    assert isinstance(matrix, Quantized)
    rows = nodes.quantize_rows(method, lowering.value(node.args[0]))
    for part in parts:
        own = slice(*part.args[2:4])
        lowering.values[part] = nodes.linear(method, rows, matrix.rows(own), None if bias is None else bias[own])
    return nodes.concatenate(method, [*map(lowering.value, parts)], 1)


def _in_parts(method: Method, x: Value, matrix: torch.Tensor, bias: torch.Tensor | None) -> Value:
    """A float product as a sum of shorter ones, which round less than XNNPACK's one running sum.

    Later layers can magnify that rounding past the float tolerance, as GPT-2's do. A head has none, and stays whole
    to share a table's bytes.
    """
    total, start = None, 0
    for columns in matrix.split(max(_SHORTEST_PART, matrix.shape[1] // _MOST_PARTS), 1):
        part = nodes.narrow(method, x, len(x.shape) - 1, start, columns.shape[1])
        product = nodes.linear(method, part, columns, None if total else bias)
        total = nodes.binary(method, "Add", total, product) if total else product
        start += columns.shape[1]
    assert total
    return total


def _stacked(matrices: list[Any]) -> Quantized:
    if len(matrices) == 1:
        return matrices[0]
    return Quantized(matrices[0].scheme, torch.cat([m.data for m in matrices]), torch.cat([m.scales for m in matrices]))


def _has_fixed_weights(node: Node) -> bool:
    return all(source.fixed for source in node.args[1:] if source is not None)


def _bias(layers: list[Node]) -> torch.Tensor | None:
    biases = [bias_of(layer) for layer in layers]
    if not any(biases):
        return None
    return torch.cat(
        [fold(bias) if bias else torch.zeros(layer.shape[-1]) for layer, bias in zip(layers, biases, strict=True)]
    )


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
