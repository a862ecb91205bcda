"""Attention that a model computes by itself, without transformers' interface, recognised in its graph.

Such a model is traced on the whole cache. Each `softmax(query @ keys * scale + bias + mask) @ values` then becomes
the operator that reads only the slots in use.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from etkit.errors import NEEDS_FAMILY, UnsupportedError
from etkit.graph import ops
from etkit.graph.build import Builder, rewrite
from etkit.graph.evaluate import fold
from etkit.graph.ir import Graph, Node

aten: Any = torch.ops.aten
_HIDES = -1e4  # a score from here down
_SWAP_HEADS = (0, 2, 1, 3)


@dataclass
class _Scores:
    """`product * scale + sum(bias * factor) + mask`."""

    product: Node
    scale: float = 1
    biases: list[tuple[Node, float]] = field(default_factory=list)
    mask: Node | None = None


def recognise(graph: Graph, masks: Collection[Node]) -> None:
    """Rewrite `graph` in place. `masks` are those that the model was given."""
    rewrite(graph, lambda build, node: _attention(build, node, masks))
    for node in graph.nodes:
        if node.op is not ops.attend and any(source.op is ops.store for source in node.inputs()):
            cause = "it attends neither through transformers' AttentionInterface, nor by a plain softmax over its mask"
            raise UnsupportedError(f"Can't export {node.module}: {cause}.", NEEDS_FAMILY)


def masked_bias(node: Node, masks: Collection[Node]) -> tuple[Node, Node] | None:
    """If `node` is a tensor with all that one of `masks` hides filled in as hidden: that tensor, and the mask."""
    if node.op != aten.masked_fill.Scalar or not node.args[2] <= _HIDES:
        return None
    hidden = node.args[1]
    is_below_zero = hidden.op == aten.lt.Scalar and _HIDES < hidden.args[1] <= 0
    if (hidden.op == aten._to_copy.default or is_below_zero) and hidden.args[0] in masks:
        return node.args[0], hidden.args[0]
    return None


def _attention(build: Builder, node: Node, masks: Collection[Node]) -> Node | None:
    if node.op != aten.matmul.default:
        return None
    weights, values = _unshaped(node.args[0]), _cache_in(node.args[1])
    if values is None or weights.op != aten._softmax.default or weights.args[1] not in (-1, len(weights.shape) - 1):
        return None
    scores = _scores(weights.args[0], masks)
    if scores is None or scores.mask is None:
        return None
    query, turned = scores.product.args
    rank = len(turned.shape)
    is_transposed = turned.op == aten.permute.default and turned.args[1] == (*range(rank - 2), rank - 1, rank - 2)
    keys = _cache_in(turned.args[0]) if is_transposed else None
    if keys is None:
        return None
    heads, (length, size), slots = math.prod(query.shape[:-2]), query.shape[-2:], keys.shape[2]
    bias = None
    for term, factor in scores.biases:
        if term.shape[-3:] != (heads, 1, slots):
            return None
        term = _times(build, build.reshape(term, (1, heads, 1, slots)), factor)
        bias = build.add(aten.add.Tensor, (bias, term), term.shape, term.dtype) if bias else term
    query = _times(build, build.permute(build.reshape(query, (1, heads, length, size)), _SWAP_HEADS), scores.scale)
    args = query, keys, values, scores.mask, None, bias, None
    output = build.add(ops.attend, args, (1, length, heads, values.shape[3]), node.dtype)
    return build.reshape(build.permute(output, _SWAP_HEADS), node.shape)


def _scores(node: Node, masks: Collection[Node]) -> _Scores | None:
    """From a softmax's input back to the product, if only such steps lie between."""
    scores = _Scores(node)
    while (node := _unshaped(node)).op != aten.matmul.default:
        if filled := masked_bias(node, masks):
            node, scores.mask = filled
        elif node.op in (aten.mul.Tensor, aten.div.Tensor) and isinstance(node.args[1], int | float):
            scores.scale *= node.args[1] if node.op == aten.mul.Tensor else 1 / node.args[1]
            node = node.args[0]
        elif node.op == aten.maximum.default and node.args[1].fixed and fold(node.args[1]).max() <= _HIDES:
            node = node.args[0]
        elif node.op == aten.add.Tensor and len(node.inputs()) == 2 and not node.kwargs:
            added, node = sorted(node.inputs(), key=lambda term: not _is_addend(term, masks))
            if added in masks:
                scores.mask = added
            elif added.fixed:
                scores.biases.append((added, scores.scale))
            elif added.op != aten.zeros.default:
                return None
        else:
            return None
    scores.product = node
    return scores


def _is_addend(node: Node, masks: Collection[Node]) -> bool:
    return node in masks or node.fixed or node.op == aten.zeros.default


def _unshaped(node: Node) -> Node:
    """What `node` is, but for its type and the way that its first axes are divided."""
    while node.op in (aten.reshape.default, aten._to_copy.default) and node.args[0].shape[-2:] == node.shape[-2:]:
        node = node.args[0]
    return node


def _cache_in(node: Node) -> Node | None:
    """The cache whose heads `node` has, each once or once for every query head of its group."""
    node = _unshaped(node)
    if node.op == aten.expand.default and node.args[0].shape[:-3] == node.shape[:-3]:
        node = _unshaped(node.args[0])
    return node if node.op is ops.store else None


def _times(build: Builder, node: Node, factor: float) -> Node:
    return node if factor == 1 else build.add(aten.mul.Tensor, (node, float(factor)), node.shape, node.dtype)
