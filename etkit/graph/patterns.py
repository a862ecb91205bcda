"""Find what several nodes compute together."""

from typing import Any

import torch

from etkit.graph.ir import Node

aten: Any = torch.ops.aten


def bias_of(linear: Node) -> Node | None:
    return linear.args[2] if len(linear.args) > 2 else None


def rms_normalized(node: Node) -> Node | None:
    """x, if `node` is x over the root of its rows' mean square, before any weight."""
    if node.op != aten.mul.Tensor or not all(isinstance(arg, Node) for arg in node.args):
        return None
    for x, factor in (node.args, node.args[::-1]):
        if _is_inverse_root(factor) and _is_mean_square(_without_epsilon(factor.args[0]), x):
            return x
    return None


def rms_epsilon(node: Node) -> float:
    """What a node that `rms_normalized` knows adds to the mean square."""
    [factor] = (arg for arg in node.args if arg is not rms_normalized(node))
    total = factor.args[0]
    return 0.0 if total is _without_epsilon(total) else total.args[1]


def _is_inverse_root(node: Node) -> bool:
    return node.op == aten.rsqrt.default or (node.op == aten.pow.Tensor_Scalar and node.args[1] == -0.5)


def _without_epsilon(node: Node) -> Node:
    is_sum = node.op == aten.add.Tensor and isinstance(node.args[1], float) and node.args[1] >= 0 and not node.kwargs
    return node.args[0] if is_sum else node


def _is_mean_square(node: Node, x: Node) -> bool:
    if node.op != aten.mean.dim or node.shape != (*x.shape[:-1], 1):
        return False
    square = node.args[0]
    return (square.op, square.args) in ((aten.pow.Tensor_Scalar, (x, 2)), (aten.mul.Tensor, (x, x)))
