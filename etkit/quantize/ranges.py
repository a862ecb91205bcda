"""Which caches fit float16 whatever the tokens are: proved from the weights, since no sample holds every token.

A norm's output has a known length, and a linear layer can stretch that only by the length of its own rows.
"""

import functools
import math
from typing import Any

import torch

from etkit.graph import dims, ops
from etkit.graph.evaluate import fold, row_blocks
from etkit.graph.ir import Graph, Node, State
from etkit.graph.patterns import rms_normalized

aten: Any = torch.ops.aten

_LIMIT = torch.finfo(torch.float16).max / 2  # with room for what quantization adds
_WITHIN_ONE = {aten.cos.default, aten.sin.default, aten.tanh.default, aten.sigmoid.default}
_NO_LARGER = {
    aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.expand.default, aten.neg.default,
    aten._to_copy.default, aten.embedding.default, aten.index.Tensor, aten.index_select.default, aten.repeat.default,
    aten.silu.default, aten.gelu.default, aten.relu.default,
}  # fmt: skip


def half_caches(graph: Graph) -> set[State]:
    bounds = _Bounds()
    stores = [node for node in graph.nodes if node.op is ops.store]
    return {node.args[0] for node in stores if bounds.element(node.args[1]) <= _LIMIT}


class _Bounds:
    """Upper bounds, which are infinite where nothing is known."""

    def __init__(self) -> None:
        self.element, self.length = functools.cache(self._element), functools.cache(self._length)

    def _element(self, node: Any) -> float:
        """Of the magnitude of any element."""
        if not isinstance(node, Node):
            return math.inf if dims.is_dynamic(node) else abs(node or 0)
        if node.fixed:
            return max(float(block.abs().max()) for block in row_blocks(node))
        op, args = node.op, node.args
        if rms_normalized(node) or op == aten.layer_norm.default:
            return self.length(node)
        if op in _WITHIN_ONE:
            return 1.0
        if op in _NO_LARGER:
            return self.element(args[0])
        if op == aten.cat.default:
            return max(map(self.element, args[0]))
        if op in (aten.where.self, aten.slice_scatter.default):
            return max(self.element(arg) for arg in node.inputs() if arg.dtype != torch.bool)
        if op == aten.clamp.default and len(args) == 3 and None not in args:
            return max(map(self.element, args[1:]))
        if op in (aten.mul.Tensor, aten.mul.Scalar):
            return self.element(args[0]) * self.element(args[1])
        if op in (aten.add.Tensor, aten.sub.Tensor) and not node.kwargs:
            return self.element(args[0]) + self.element(args[1])
        if op == aten.linear.default and args[1].fixed:
            return self.length(args[0]) * self.length(args[1]) + sum(map(self.element, args[2:]))
        return math.inf

    def _length(self, node: Node) -> float:
        """Of the Euclidean length of any row."""
        op, args, width = node.op, node.args, node.shape[-1]
        if dims.is_dynamic(width):
            return math.inf
        if node.fixed:
            return max(float(block.float().norm(dim=-1).max()) for block in row_blocks(node))
        if rms_normalized(node):
            return math.sqrt(width)
        if op == aten.layer_norm.default:
            weight, bias = (*args, None, None)[2:4]
            shift = float(fold(bias).norm()) if bias else 0
            return math.sqrt(math.prod(args[1])) * (self.element(weight) if weight else 1) + shift
        rows = [arg for arg in node.inputs() if not arg.fixed and arg.shape[-1:] == (width,)]
        if op == aten.mul.Tensor and len(rows) == 1:
            return self.length(rows[0]) * self.element(args[1] if args[0] is rows[0] else args[0])
        if op == aten.add.Tensor and len(rows) == 2 and not node.kwargs:
            return self.length(rows[0]) + self.length(rows[1])
        if op == aten.reshape.default and rows:
            return self.length(rows[0])
        return self.element(node) * math.sqrt(width)
