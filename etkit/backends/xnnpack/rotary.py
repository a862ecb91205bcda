"""Rotary embedding in few nodes: for one token, each node costs more than its arithmetic."""

from typing import Any

import torch

from etkit.backends.xnnpack import nodes
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Method, Value
from etkit.graph.ir import Node

aten: Any = torch.ops.aten

_WIDEST_HEAD = 128  # for which a product is cheaper than the four nodes that it replaces
_HEADS = 2  # the axis, in [B, S, heads, size]


def half_rotated(cat: Node) -> Node | None:
    """x, if `cat` is `rotate_half(x)`."""
    if cat.op != aten.cat.default or len(cat.args[0]) != 2:
        return None
    negated, first = cat.args[0]
    if negated.op != aten.neg.default or {negated.args[0].op, first.op} != {aten.slice.Tensor}:
        return None
    x, axis = first.args[0], len(cat.shape) - 1
    half = x.shape[-1] // 2
    halves = (x, axis, 0, half, 1), (x, axis, half, 2 * half, 1)
    is_rotation = cat.shape == x.shape and (first.args, negated.args[0].args) == halves
    return x if is_rotation and x.shape[-1] <= _WIDEST_HEAD else None


def rotate_half(method: Method, x: Value) -> Value:
    first, second = torch.eye(x.shape[-1]).chunk(2)
    return nodes.linear(method, x, torch.cat([-second, first]))


def of_all_heads(lowering: Lowering, total: Node) -> Value | None:
    """`x * cos + rotate_half(x) * sin`, where x is some heads of a product: queries and keys are then turned as one."""
    if not all(isinstance(term, Node) and term.op == aten.mul.Tensor for term in total.args):
        return None
    (x, cos), (turned, sin) = (term.args for term in total.args)
    if half_rotated(turned) != x or len(x.shape) != 4 or total.shape != x.shape:
        return None
    if not all(isinstance(table, Node) and table.shape[_HEADS:] == (1, x.shape[3]) for table in (cos, sin)):
        return None
    method = lowering.method
    heads = nodes.narrowed_from(method, lowering.value(x), _HEADS)
    if heads is None:
        return None
    whole, start = heads

    def turned_whole() -> Value:
        straight = nodes.binary(method, "Multiply", whole, lowering.value(cos))
        across = nodes.binary(method, "Multiply", rotate_half(method, whole), lowering.value(sin))
        return nodes.binary(method, "Add", straight, across)

    return nodes.narrow(method, lowering.once((whole, cos, sin), turned_whole), _HEADS, start, x.shape[_HEADS])
