"""Find where a rotation costs nothing: residual streams, and the values of attention."""

from typing import Any

import torch

from etkit.graph import ops
from etkit.graph.ir import Graph, Node
from etkit.graph.patterns import rms_normalized
from etkit.quantize.matrices import matrix_of

aten: Any = torch.ops.aten


def carried(node: Node) -> list[Node]:
    """The inputs of a node that treats all channels alike and linearly, and so commutes with a rotation; else none."""
    op, args = node.op, node.args
    if not node.shape or node.fixed or not node.dtype.is_floating_point:
        return []
    if op in (ops.take, ops.mix):
        return [args[0]] if op is ops.take else list(args[2])
    whole = [source for source in node.inputs() if source.shape[-1:] == node.shape[-1:]]
    last = len(node.shape) - 1
    if op == aten.add.Tensor:
        commutes = len(whole) == 2
    elif op in (aten.mul.Tensor, aten.mul.Scalar):
        commutes = len(whole) == 1 and not rms_normalized(node)
    elif op == aten.permute.default:
        commutes = args[1][-1] == last
    else:
        commutes = op == aten.reshape.default or (op == aten.slice.Tensor and args[1] != last)
    return whole if commutes else []


def normalized(node: Node) -> Node | None:
    """The input of a norm over the channels."""
    is_layer_norm = node.op == aten.layer_norm.default and len(node.args[1]) == 1
    return node.args[0] if is_layer_norm else rms_normalized(node)


def stream_nodes(graph: Graph) -> set[Node]:
    """The sums that several layers read, and all that is added up in them."""
    streams: dict[Node, set[Node]] = {}
    sums = {node for node in graph.nodes if node.op == aten.add.Tensor and carried(node)}
    for node in reversed(graph.nodes):
        if node in sums or node in streams:
            stream = streams.setdefault(node, {node})
            moving = [source for source in carried(node) if not source.fixed]
            for source in moving:
                joining = streams.get(source, {source})
                stream |= joining
                streams |= dict.fromkeys(joining, stream)
    read = {normalized(node) for node in graph.nodes}
    read |= {node.args[0] for node in graph.nodes if node.op == aten.linear.default and matrix_of(node)}
    distinct = {id(stream): stream for stream in streams.values()}.values()
    return {node for stream in distinct if len(stream & read) > 1 and not _is_renewed(stream, sums) for node in stream}


def _is_renewed(stream: set[Node], sums: set[Node]) -> bool:
    """As in BERT, where a norm follows each sum: to turn it would take two turns for each as the model runs."""
    return len(stream & sums) == 1 and any(node.op == aten.layer_norm.default for node in stream)


def value_pairs(graph: Graph) -> list[tuple[Node, Node, int]]:
    """The layer that makes an attention's values, the one that reads its result, and the size of a head."""
    users, pairs = graph.users(), []

    def keeps_heads(node: Node, size: int) -> bool:
        if node.op == aten.reshape.default:
            return node.shape[-1] % size == 0
        return node.op in (ops.store, ops.hold) or (node.op == aten.permute.default and bool(carried(node)))

    for attention in (node for node in graph.nodes if node.op is ops.attend):
        maker, reader, size = attention.args[2], attention, attention.shape[-1]
        while len(users[maker]) == 1 and not maker.fixed and keeps_heads(maker, size):
            maker = maker.inputs()[0]
        while len(users[reader]) == 1 and keeps_heads(users[reader][0], size):
            reader = users[reader][0]
        if len(users[maker]) == len(users[reader]) == 1:
            ends = maker, users[reader][0]
            if all(end.op == aten.linear.default and matrix_of(end) for end in ends) and maker.shape[-1] % size == 0:
                pairs.append((*ends, size))
    return pairs
