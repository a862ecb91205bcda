"""Which caches fit float16 whatever the tokens are: proved from the weights, since no sample holds every token.

A norm's output has a known length, and a linear layer can stretch that only by the length of its own rows.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from etkit.graph import dims, ops
from etkit.graph.evaluate import fold, row_blocks
from etkit.graph.ir import Graph, Node, State
from etkit.graph.patterns import rms_normalized

aten: Any = torch.ops.aten

_LIMIT = 2.0**15  # half of float16's range, which leaves room for what quantization adds
_LARGEST_SCORE = 128  # float16's step there is 0.06; some models, such as Qwen2, have scores in the thousands
_MOST_SHRINK, _LEAST_BOOST = 1024, 16
_WITHIN_ONE = {aten.cos.default, aten.sin.default, aten.tanh.default, aten.sigmoid.default}
_NO_LARGER = {
    aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.expand.default, aten.neg.default,
    aten._to_copy.default, aten.embedding.default, aten.index.Tensor, aten.index_select.default, aten.repeat.default,
    aten.silu.default, aten.gelu.default, aten.relu.default,
}  # fmt: skip


@dataclass(frozen=True)
class HalfAttention:
    """The powers of two that keep one token's attention within float16's range."""

    shrink: float  # the query is divided by it, so that no score can overflow
    boost: float  # the weights are multiplied by it: Arm takes those under 0.00006 for zero


def half_precision(
    graph: Graph, scores: Mapping[Node, float], origins: Mapping[Node, Node]
) -> tuple[set[State], dict[Node, HalfAttention]]:
    """The caches that can be float16, and the attentions that can read them so.

    `scores` are their usual sizes. `origins` has, for an input of `graph`, the output of another that it is given.
    """
    bounds, attentions = _Bounds(origins), {}
    stores = [node for node in graph.nodes if node.op in (ops.store, ops.hold)]
    caches = {node.args[0] for node in stores if bounds.element(node.args[1]) <= _LIMIT}
    for node in (node for node in graph.nodes if node.op is ops.attend):
        query, keys, values = node.args[:3]
        if {keys.args[0], values.args[0]} <= caches and scores.get(node, math.inf) <= _LARGEST_SCORE:
            largest = bounds.element(query) * max(1, bounds.element(keys.args[1]) * query.shape[-1])
            shrink = _power_of_two(largest / _LIMIT)
            boost = _LIMIT / _power_of_two(bounds.element(values.args[1]))
            if shrink <= _MOST_SHRINK and boost >= _LEAST_BOOST:
                attentions[node] = HalfAttention(shrink, boost)
    least = min((half.boost for half in attentions.values()), default=1)  # one for all, which one constant undoes
    return caches, {node: HalfAttention(half.shrink, least) for node, half in attentions.items()}


def _power_of_two(number: float) -> float:
    """The least that is at least `number`, and 1."""
    return 2.0 ** math.ceil(math.log2(min(max(number, 1), 2.0**100)))


class _Bounds:
    """Upper bounds, which are infinite where nothing is known."""

    def __init__(self, origins: Mapping[Node, Node]) -> None:
        self._origins = origins
        self.element, self.length = functools.cache(self._element), functools.cache(self._length)

    def _element(self, node: Any) -> float:
        """Of the magnitude of any element."""
        if not isinstance(node, Node):
            return math.inf if dims.is_dynamic(node) else abs(node or 0)
        if node.fixed:
            return max(float(block.abs().max()) for block in row_blocks(node))
        op, args = node.op, node.args
        if node in self._origins or rms_normalized(node) or op in (aten.layer_norm.default, ops.turn):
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
        if node in self._origins:
            return self.length(self._origins[node])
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
        if op in (aten.reshape.default, ops.turn) and rows:
            return self.length(rows[0])
        return self.element(node) * math.sqrt(width)
