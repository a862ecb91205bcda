"""Run the calibration samples through a graph a node at a time, quantizing each int4 layer on the way.

Every layer is so calibrated on what the quantized layers before it really give, and only one layer's weights are
in memory. The original can run alongside. Each layer is then first corrected toward the original's output, which
undoes much of the error that came before it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etkit.graph import ops, sweep
from etkit.graph.evaluate import Call, fold
from etkit.graph.ir import Graph, Node
from etkit.graph.sweep import rows_of
from etkit.progress import Advance
from etkit.quantize.gptq import Inputs
from etkit.quantize.integers import Rows
from etkit.quantize.matrices import matrix_size
from etkit.quantize.plan import Plan
from etkit.quantize.schemes import FLOAT, Quantized

aten: Any = torch.ops.aten

_CORRECTION = 0.5  # the share of the least-squares correction that is applied: all of it fits the samples too closely
_HEAD_BLOCK = 1 << 25  # elements: each block takes a loop over its columns
_LOUDEST = 10  # times the median token's size: no token counts for more


class Calibration:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        """`graph` is an encoder, or the decoder with logits for all positions."""
        self._graph, self._plan, self._users = graph, plan, graph.users()
        self._layers = [node for node in graph.nodes if node.op == aten.linear.default and plan.scheme(node).bits == 4]
        self._samples: Sequence[sweep.Inputs] = ()
        self._quantized: list[Call] = []
        self._original: list[Call] = []
        self._matrices: dict[Node, Tensor] = {}  # float weights that were read for calibrating, until they are run
        self._rounded: dict[tuple[Node, bool], Rows] = {}
        self.weights = sum(map(matrix_size, self._layers))

    @torch.inference_mode()
    def run(self, samples: Sequence[sweep.Inputs], with_original: bool, advance: Advance) -> None:
        """`samples` are the inputs of one call each. `advance` counts int4 weights."""
        self._samples = samples
        for calls in (self._quantized, self._original)[: 1 + with_original]:
            calls += [Call(self._graph, sample, {}) for sample in samples]
        head = self._graph.head().module if self._graph.states else None
        last_use = self._graph.last_uses()
        for node in self._graph.nodes[: self._graph.nodes.index(self._layers[-1]) + 1]:
            if node in self._layers and not self._plan.is_calibrated(node):
                self._quantize(node, advance, is_head=node.module == head)
            if node.module == head and node.op == aten.linear.default and self._plan.scheme(node) != FLOAT:
                continue  # nothing needs the logits
            self._compute(node, self._original)
            self._compute(node, self._quantized)
            for call in (*self._quantized, *self._original):
                call.states.clear()  # each sample is one call from position 0
                call.release(last_use[node])
            self._rounded = {key: rows for key, rows in self._rounded.items() if key[0] not in last_use[node]}

    def _quantize(self, first: Node, advance: Advance, is_head: bool) -> None:
        """`first`, with the layers that share its input and scheme."""
        source, plan, scheme = first.args[0], self._plan, self._plan.scheme(first)
        layers = [layer for layer in self._users[source] if layer in self._layers and plan.scheme(layer) == scheme]
        advance(sum(map(matrix_size, layers)))
        rows = rows_of(self._quantized, source)
        sizes = rows.norm(dim=1, keepdim=True)
        shares = (_LOUDEST * sizes.median() / sizes).clamp(max=1).nan_to_num(1)

        def columns(tensor: Tensor) -> Rows:
            return Rows.of(tensor.mul_(shares).T.contiguous())

        drift = columns(rows_of(self._original, source).sub_(rows)) if self._original and not is_head else None
        channels = columns(rows)
        inputs = Inputs(channels.times(channels))
        if is_head:  # too large to take whole, and as a tied table it must stay what it is
            for layer in layers:
                plan.put(layer, plan.quantized(layer, inputs.quantize, _HEAD_BLOCK))
            return
        weights = [fold(layer.args[1]) for layer in layers]
        together, wanted = torch.cat(weights), None  # layers that share their input go through the loop as one
        if drift:
            self._matrices |= dict(zip(layers, weights, strict=True))
            wanted = sweep.product(channels.times(drift), together)
            if len(layers) == 1 and (residual := self._residual(first)):
                wanted += channels.times(
                    columns(rows_of(self._original, residual) - rows_of(self._quantized, residual))
                )
            wanted *= _CORRECTION
        matrix, start = inputs.quantize(together, scheme, wanted), 0
        for layer, weight in zip(layers, weights, strict=True):
            plan.put(layer, matrix.rows(slice(start, start := start + len(weight))))

    def _residual(self, layer: Node) -> Node | None:
        """What a layer's output is added to: the layer can make up for that one's error too."""
        users = self._users[layer]
        if len(users) != 1 or users[0].op != aten.add.Tensor:
            return None
        known = self._quantized[0].values
        return next((other for other in users[0].inputs() if other in known and other.shape == layer.shape), None)

    def _compute(self, node: Node, calls: Sequence[Call]) -> None:
        if node.op is ops.store:  # all of a sample's keys are in this one call
            for call in calls:
                call.values[node] = call.values[node.args[1]]
        elif node.op is ops.attend and self._graph.states:
            for call, (_, position) in zip(calls, self._samples, strict=False):
                _attend(node, call, position)
        elif calls and node.op == aten.linear.default and self._plan.scheme(node) != FLOAT:
            sweep.distribute(node, calls, self._product(node, calls))
        elif calls:
            sweep.compute(node, calls)

    def _product(self, node: Node, calls: Sequence[Call]) -> Tensor:
        """The original's is in int8 too, which is far finer than what it is compared with."""
        source, is_original = node.args[0], calls is self._original
        if is_original:
            weights = Rows.of(self._matrices.pop(node) if node in self._matrices else fold(node.args[1]))
        else:
            matrix = self._plan.matrix(node)
            assert isinstance(matrix, Quantized)
            if matrix.scheme.group:
                return sweep.linear(node, rows_of(calls, source), matrix.blocks())
            weights = Rows(matrix.levels(), matrix.scales)
        if (source, is_original) not in self._rounded:
            self._rounded[source, is_original] = Rows.of(rows_of(calls, source))
        return sweep.with_bias(node, self._rounded[source, is_original].times(weights))


def _attend(node: Node, call: Call, position: Tensor) -> None:
    """A call may hold several sequences of one length, each from position 0."""
    query, keys, values, mask = (call.values[source] for source in node.args[:4])
    length = int(position[-1]) + 1
    keys, values = (x[0].unflatten(1, (-1, length)).transpose(0, 1) for x in (keys, values))
    query = query.reshape(-1, length, *query.shape[2:])
    call.values[node] = sweep.attend(query, keys, values, mask[:, :, :length], *node.args[4:]).flatten(0, 1)[None]
