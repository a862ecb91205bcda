"""Divide a vocabulary's table in two, so that its frequent tokens can keep eight bits.

Tokenizers number their tokens roughly by frequency. The first rows are few bytes, and carry most of the probability.
"""

from typing import Any

import torch

from etkit.graph.build import Builder, rewrite
from etkit.graph.evaluate import is_row_wise
from etkit.graph.ir import Graph, Node
from etkit.graph.patterns import bias_of
from etkit.quantize.matrices import matrix_argument

aten: Any = torch.ops.aten

FREQUENT = 8192


def is_frequent_part(matrix: Node) -> bool:
    return matrix.op == aten.slice.Tensor and matrix.args[1:4] == (0, 0, FREQUENT)


def divide_tables(graph: Graph) -> None:
    """Rewrite, in place, the graph's lookups in large tables, and its head."""
    head = graph.head() if graph.states else None

    def divided(build: Builder, node: Node) -> Node | None:
        if node is not head and node.op != aten.embedding.default:
            return None
        table = matrix_argument(node)
        if not table.fixed or not is_row_wise(table) or table.shape[0] < 2 * FREQUENT:
            return None
        return (_head if node is head else _lookup)(build, node, *_halves(build, table))

    rewrite(graph, divided)


def _halves(build: Builder, tensor: Node) -> tuple[Node, Node]:
    return build.slice(tensor, 0, 0, FREQUENT), build.slice(tensor, 0, FREQUENT, tensor.shape[0] - FREQUENT)


def _head(build: Builder, node: Node, *tables: Node) -> Node:
    x, bias = node.args[0], bias_of(node)
    biases = _halves(build, bias) if bias else (None, None)
    parts = [
        build.add(aten.linear.default, (x, table, part), (*x.shape[:-1], table.shape[0]), node.dtype)
        for table, part in zip(tables, biases, strict=True)
    ]
    return build.add(aten.cat.default, (parts, -1), node.shape, node.dtype)


def _lookup(build: Builder, node: Node, frequent: Node, rare: Node) -> Node:
    ids = node.args[1]

    def of_ids(op: Any, *args: Any, dtype: torch.dtype = ids.dtype) -> Node:
        return build.add(op, args, ids.shape, dtype)

    indices = (
        of_ids(aten.clamp.default, ids, None, FREQUENT - 1),
        of_ids(aten.clamp.default, of_ids(aten.sub.Tensor, ids, FREQUENT), 0),
    )
    rows = [
        build.add(aten.embedding.default, pair, node.shape, node.dtype)
        for pair in zip((frequent, rare), indices, strict=True)
    ]
    is_frequent = build.reshape(of_ids(aten.lt.Scalar, ids, FREQUENT, dtype=torch.bool), (*ids.shape, 1))
    return build.add(aten.where.self, (is_frequent, *rows), node.shape, node.dtype)
