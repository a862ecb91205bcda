"""The few layers of a decoder that int4 would harm out of all proportion."""

from collections.abc import Mapping

import torch

from etkit.graph import ops
from etkit.graph.ir import Graph, Node
from etkit.quantize.matrices import is_routed, matrix_key, matrix_of
from etkit.quantize.streams import stream_nodes
from etkit.quantize.survey import Channels

_UNBALANCED = 3  # times the noise of a balanced input
_WRITERS_A_BLOCK, _FEWEST_BLOCKS = 2, 12


def sensitive_modules(graph: Graph, surveyed: Mapping[str, Channels]) -> set[str]:
    """A deep model's first block, whose error all others inherit; and layers that write huge values to the stream."""
    layers = [node for node in graph.nodes if node.op == torch.ops.aten.linear.default and matrix_of(node)]
    stream = stream_nodes(graph)
    writers = [layer for layer in layers if layer in stream]
    sensitive: set[Node] = set()
    whole_layers = {layer for layer in writers if not is_routed(layer)}
    ends = [index for index, node in enumerate(graph.nodes) if node in whole_layers or node.op is ops.mix]
    if len(ends) >= _WRITERS_A_BLOCK * _FEWEST_BLOCKS:
        sensitive.update(set(layers).intersection(graph.nodes[: ends[_WRITERS_A_BLOCK - 1] + 1]))
    for layer in whole_layers:
        channels = surveyed.get(matrix_key(layer))
        if channels and channels.imbalance() > _UNBALANCED:
            sensitive.add(layer)
    held = {node.when for node in (user.args[1] for user in graph.nodes if user.op is ops.hold)}
    sensitive.update(layer for layer in layers if layer.when in held)  # they run once, so int4 would gain no speed
    return {layer.module for layer in sensitive}
