"""The matrices of a graph: which nodes have one, and what it is called."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch

from etkit.graph import ops
from etkit.graph.ir import CONSTANT, WEIGHT, Graph, Node
from etkit.graph.lazy import LazyWeight

aten: Any = torch.ops.aten
_SMALL_TABLE = 1 << 19  # elements


def matrix_of(node: Node) -> Node | None:
    """The matrix of a linear layer or an embedding, if it is made of one of the checkpoint's."""
    if node.op not in (aten.linear.default, aten.embedding.default):
        return None
    matrix = matrix_argument(node)
    return matrix if matrix.fixed and len(stored_matrices(matrix)) == 1 else None


def matrix_argument(node: Node) -> Node:
    """A linear layer takes its matrix second, and an embedding first."""
    return node.args[1] if node.op == aten.linear.default else node.args[0]


def is_large_table(matrix: Node) -> bool:
    """Of words, and not of positions or types."""
    return math.prod(stored_matrices(matrix)[0].shape) > _SMALL_TABLE


def stored_matrices(matrix: Node) -> list[LazyWeight]:
    return [weight for weight in matrix.weights() if weight.dim() > 1]


def matrix_key(node: Node) -> str:
    """Names a matrix across graphs. Tied layers have the same key."""
    matrix = matrix_of(node)
    assert matrix is not None
    return _describe(matrix)


def _describe(arg: Any) -> str:
    if not isinstance(arg, Node):
        return str(arg)
    if arg.op == CONSTANT:
        return _digest(arg)
    return arg.args[0].key if arg.op == WEIGHT else f"{arg.op}({', '.join(map(_describe, arg.args))})"


@functools.lru_cache(4096)
def _digest(constant: Node) -> str:
    return str(hash(tuple(constant.args[0].flatten().tolist())))


def matrix_size(node: Node) -> int:
    matrix = matrix_of(node)
    return math.prod(matrix.shape) if matrix else 0


def users_by_matrix(graphs: Iterable[Graph]) -> dict[str, list[Node]]:
    """Linear layers come first: a tied table follows its head."""
    users: dict[str, list[Node]] = {}
    for graph in graphs:
        for node in filter(matrix_of, graph.nodes):
            users.setdefault(matrix_key(node), []).append(node)
    return {key: sorted(nodes, key=lambda node: node.op != aten.linear.default) for key, nodes in users.items()}


def is_routed(node: Node) -> bool:
    """Whether it is part of an expert."""
    return any(part.predicate.op is ops.is_chosen for part in node.when)


def router_keys(graphs: Iterable[Graph]) -> set[str]:
    """Of the last layers before each choice of experts."""
    waiting = [node.args[0] for graph in graphs for node in graph.nodes if node.op is ops.mix]
    seen, keys = set(waiting), set()
    while waiting:
        node = waiting.pop()
        if matrix_of(node):
            keys.add(matrix_key(node))
        else:
            waiting += [source for source in node.inputs() if source not in seen and not source.fixed]
            seen.update(waiting)
    return keys
