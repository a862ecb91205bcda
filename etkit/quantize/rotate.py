"""Rewrite a graph so that quantized layers see rotated inputs, which have no outlier channels.

For an orthogonal Q, x W^T = (x Q)(W Q)^T. A residual stream is turned for nothing: Q goes into the layers that write
to it, an RMS norm doesn't mind, and the norm's weight goes into the layers that read it (QuaRot, Ashkboos et al. 2024).
Other inputs are turned as the model runs, where the survey says that it pays. A graph's own inputs and its result
stay as they were.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from etkit.graph import ops
from etkit.graph.build import Builder
from etkit.graph.evaluate import fold
from etkit.graph.ir import CONSTANT, Condition, Graph, Node
from etkit.graph.patterns import bias_of, rms_epsilon
from etkit.graph.rotation import Rotation
from etkit.quantize.matrices import is_large_table, matrix_key, matrix_of
from etkit.quantize.streams import carried, normalized, stream_nodes, value_pairs
from etkit.quantize.survey import Channels

aten: Any = torch.ops.aten

_BLOCK = 64  # channels that are turned together as the model runs
_WIDEST_SPAN = 16  # past it an input is turned; a turned one has about 8
_WORTH_SCALING = 2  # times less noise, for one more operator
_WORTH_LEAVING = 16  # times less noise, for turning a stream back and scaling its channels


@dataclass(frozen=True)
class _Turned:
    """A node's value is `rows` turned back, times `gain`, plus `shift`."""

    rows: Node
    gain: Node | None = None
    shift: Node | None = None


@dataclass(frozen=True)
class _Change:
    """Of a layer's input, as the model runs: it is divided by `scales`, and then turned."""

    rotation: Rotation
    scales: Tensor | None


def rotate(graph: Graph, surveyed: Mapping[str, Channels], turn_streams: bool = True, turn_all: bool = False) -> None:
    """Rewrite `graph` in place. `surveyed` has the inputs of the quantized layers, in all of the model's graphs.

    In a turned stream, the error of every weight meets the stream's loudest channels. Calibration steers the error
    away from them. int4 that is rounded to nearest can't, and does better without `turn_streams`.

    With `turn_all`, tables and all other inputs are turned too, whatever that costs as the model runs.
    """
    rewriter = _Rewriter(graph, surveyed, stream_nodes(graph) if turn_streams else set(), turn_all)
    for node in graph.nodes:
        rewriter.visit(node)
    rewritten = rewriter.build.graph(
        graph.inputs, [rewriter.plain.get(node, node) for node in graph.outputs], graph.sizes
    )
    graph.nodes, graph.outputs = rewritten.nodes, rewritten.outputs


class _Rewriter:
    """Builds each node as it was, and turned too where it can be. Whatever then goes unused is dropped."""

    def __init__(self, graph: Graph, surveyed: Mapping[str, Channels], stream: set[Node], turn_all: bool) -> None:
        self.build = Builder()
        self.plain = {node: node for node in graph.inputs}
        self._turned: dict[Node, _Turned] = {}
        self._surveyed, self._stream, self._turn_all = surveyed, stream, turn_all
        self._head = graph.head() if graph.states else None
        self._constants: dict[Any, Node] = {}
        self._makes_values: dict[Node, Rotation] = {}
        self._reads_values: dict[Node, Rotation] = {}
        for maker, reader, size in value_pairs(graph):
            self._makes_values[maker] = self._reads_values[reader] = Rotation((size,), is_signed=True)
        for node in self._stream.intersection(graph.inputs):
            self._turned[node] = _Turned(self._turn(node, _of_stream(node)))

    def visit(self, node: Node) -> None:
        self.build.module = node.module
        self.build.when = tuple(Condition(self.plain[part.predicate], part.holds) for part in node.when)
        if matrix_of(node):
            self._settle(node, self._linear(node) if node.op == aten.linear.default else self._lookup(node))
        elif node in self._stream and carried(node):
            self._settle(node, self._copy(node, {source: self._rows_of(source) for source in carried(node)}))
        else:
            self._visit_plain(node)

    def _settle(self, node: Node, rows: Node) -> None:
        """`rows` is the node's value, turned if it is in a stream."""
        self.plain[node] = rows
        if node in self._stream:
            self._turned[node], self.plain[node] = _Turned(rows), self._turn(rows, _of_stream(node).inverse())

    def _visit_plain(self, node: Node) -> None:
        """A node that has to be computed as it was, unless it lies between a stream and a layer."""
        self.plain[node] = self._copy(node, {})
        turned = self._after_stream(node)
        is_bare = turned is not None and not turned.gain and not turned.shift
        if node in self._stream and not is_bare:
            turned = _Turned(self._turn(self.plain[node], _of_stream(node)))
        if turned:
            self._turned[node] = turned

    def _rows_of(self, source: Node) -> Node:
        return self._turn(source, _of_stream(source)) if source.fixed else self._turned[source].rows

    def _copy(self, node: Node, instead: Mapping[Node, Node]) -> Node:
        def renewed(arg: Any) -> Any:
            return (instead.get(arg) or self.plain.get(arg, arg)) if isinstance(arg, Node) else arg

        return self.build.copy(node, renewed)

    def _after_stream(self, node: Node) -> _Turned | None:
        """The way from a stream to the layers that read it: a norm, its weight and bias, and changes of shape."""
        source = normalized(node)
        if source in self._stream:
            return self._norm(node, self._turned[source].rows)
        moving = carried(node) if node.op is ops.take else [source for source in node.inputs() if not source.fixed]
        if len(moving) != 1 or moving[0] not in self._turned:
            return None
        turned = self._turned[moving[0]]
        if node.op in (aten.reshape.default, aten.permute.default, aten.slice.Tensor, ops.take) and carried(node):
            return replace(turned, rows=self._copy(node, {moving[0]: turned.rows}))
        vectors = [source for source in node.inputs() if source.fixed and source.shape[-1:] == node.shape[-1:]]
        if len(vectors) != 1 or math.prod(vectors[0].shape) != node.shape[-1] or node.shape != moving[0].shape:
            return None
        vector = self.build.reshape(vectors[0], node.shape[-1:])
        if node.op == aten.mul.Tensor and not turned.gain and not turned.shift:
            return replace(turned, gain=vector)
        if node.op == aten.add.Tensor and not turned.shift and not node.kwargs:
            return replace(turned, shift=vector)
        return None

    def _norm(self, node: Node, rows: Node) -> _Turned | None:
        gain = shift = None
        if node.op == aten.layer_norm.default:
            given = dict(enumerate(node.args))
            gain, shift, epsilon = given.get(2), given.get(3), given.get(4, 1e-5)
            if not all(part.fixed for part in (gain, shift) if part):
                return None
            width = node.shape[-1]  # the mean is now the first channel
            rows = self._times(rows, self._constant(("centred", width), (torch.arange(width) > 0).float()))
        else:
            epsilon = rms_epsilon(node)
        add, column, dtype = self.build.add, (*rows.shape[:-1], 1), rows.dtype
        squares = add(aten.pow.Tensor_Scalar, (rows, 2), rows.shape, dtype)
        mean = add(aten.mean.dim, (squares, (-1,), True), column, dtype)
        factor = add(aten.rsqrt.default, (add(aten.add.Tensor, (mean, epsilon), column, dtype),), column, dtype)
        return _Turned(self._times(rows, factor), gain, shift)

    def _linear(self, node: Node) -> Node:
        source, matrix, bias = node.args[0], node.args[1], bias_of(node)
        rows, bias = self.plain[source], bias and self.plain.get(bias, bias)
        channels, turned = self._surveyed.get(matrix_key(node)), self._turned.get(source)
        if rotation := self._reads_values.get(node):
            matrix = self._turn(matrix, rotation)
        elif turned and node is not self._head and self._stays_in_stream(turned, channels):
            if turned.shift:
                bias = self.build.add(aten.linear.default, (turned.shift, matrix, bias), matrix.shape[:1], node.dtype)
            matrix = self._turn(self._times(matrix, turned.gain), _of_stream(source))
            rows = turned.rows
        elif channels and (change := _change(channels, node is self._head, self._turn_all)):
            matrix = self._changed_matrix(matrix, change)
            rows = self._turn(self._times(rows, self._scales(change, -1)), change.rotation)
        rotation = _of_stream(node) if node in self._stream else self._makes_values.get(node)
        if rotation:
            matrix, bias = self._turn(matrix, rotation, axis=0), bias and self._turn(bias, rotation)
        return self.build.add(aten.linear.default, (rows, matrix, bias), node.shape, node.dtype)

    def _stays_in_stream(self, turned: _Turned, channels: Channels | None) -> bool:
        """A norm's weight may shut out huge channels of the stream. Folded, it would let their noise in."""
        if channels is None or turned.gain is None:
            return True
        folded = len(channels.weights) * float((channels.weights * fold(turned.gain).square()).sum())
        return folded < _WORTH_LEAVING * channels.noise(channels.balancing_scales())

    def _lookup(self, node: Node) -> Node:
        """A tied table is changed as its head is, so that they stay one matrix, and its rows are changed back."""
        table, ids = node.args[0], self.plain[node.args[1]]
        channels, in_stream = self._surveyed.get(matrix_key(node)), node in self._stream
        if channels is None and (in_stream or not (self._turn_all and is_large_table(table))):
            table = self._turn(table, _of_stream(node)) if in_stream else table
            return self.build.add(node.op, (table, ids), node.shape, node.dtype)
        change = _change(channels, is_head=True) if channels else _Change(Rotation.whole(node.shape[-1], True), None)
        assert change is not None
        rows = self.build.add(node.op, (self._changed_matrix(table, change), ids), node.shape, node.dtype)
        rows = self._times(self._turn(rows, change.rotation.inverse()), self._scales(change, -1))
        return self._turn(rows, _of_stream(node)) if in_stream else rows

    def _changed_matrix(self, matrix: Node, change: _Change) -> Node:
        return self._turn(self._times(matrix, self._scales(change, 1)), change.rotation)

    def _scales(self, change: _Change, power: int) -> Node | None:
        if change.scales is None:
            return None
        return self._constant((*change.scales.tolist(), power), change.scales**power)

    def _constant(self, key: Any, tensor: Tensor) -> Node:
        return self._constants.setdefault(key, Node(CONSTANT, (tensor,), tuple(tensor.shape), tensor.dtype, fixed=True))

    def _times(self, node: Node, factor: Node | None) -> Node:
        return self.build.add(aten.mul.Tensor, (node, factor), node.shape, node.dtype) if factor else node

    def _turn(self, node: Node, rotation: Rotation, axis: int = -1) -> Node:
        if node.op is ops.turn and node.args[1:] == (rotation.inverse(), axis):
            return node.args[0]
        return self.build.add(ops.turn, (node, rotation, axis), node.shape, node.dtype)


def _of_stream(node: Node) -> Rotation:
    return Rotation.whole(node.shape[-1])


def _change(channels: Channels, is_head: bool, always: bool = False) -> _Change | None:
    """A head takes one row a call, so its change is nearly free."""
    width, scales = len(channels.weights), channels.balancing_scales()
    if is_head:
        return _Change(Rotation.whole(width, is_signed=True), scales)
    is_unbalanced = always or channels.imbalance() > _WORTH_SCALING
    if not is_unbalanced and channels.span <= _WIDEST_SPAN:
        return None
    block = max(size for size in range(1, _BLOCK + 1) if width % size == 0)
    return _Change(Rotation((block,), is_signed=True), scales if is_unbalanced else None)
