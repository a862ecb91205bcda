"""Run the calibration samples through a graph a node at a time, quantizing each int4 layer on the way.

Every layer is so calibrated on what the quantized layers before it really give, and only one layer's weights are
in memory. The float model can run alongside. Each layer is then first corrected toward the float model's output,
which undoes much of the error that came before it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from etkit.graph import ops, sweep
from etkit.graph.evaluate import Call, fold
from etkit.graph.ir import Graph, Node
from etkit.graph.sweep import product, rows_of
from etkit.progress import Advance
from etkit.quantize.gptq import Inputs
from etkit.quantize.plan import Plan, matrix_size
from etkit.quantize.schemes import FLOAT, Quantized

aten: Any = torch.ops.aten

_CORRECTION = 0.6  # the share of the least-squares correction that is applied: all of it fits the samples too closely


class Calibration:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        """`graph` is an encoder, or the decoder with logits for all positions."""
        self._graph, self._plan = graph, plan
        self._layers = [node for node in graph.nodes if node.op == aten.linear.default and plan.scheme(node).bits == 4]
        self._quantized: list[Call] = []
        self._original: list[Call] = []
        self.weights = sum(map(matrix_size, self._layers))

    @torch.inference_mode()
    def run(self, samples: Sequence[sweep.Inputs], with_original: bool, advance: Advance) -> None:
        """`samples` are the inputs of one call each. `advance` counts int4 weights."""
        for calls in (self._quantized, self._original)[: 1 + with_original]:
            calls += [Call(self._graph, sample, {}) for sample in samples]
        heads = [layer for layer in self._layers if self._graph.states and layer.module == self._graph.head().module]
        last_use = self._graph.last_uses()
        for node in self._graph.nodes[: self._graph.nodes.index(self._layers[-1]) + 1] if self._layers else ():
            if node in heads:  # nothing needs the logits
                for layer in heads:
                    self._quantize(self._waiting(layer), advance, is_head=True)
                return
            if node in self._layers:
                self._quantize(self._waiting(node), advance, is_head=False)
            _compute(node, self._original, None)
            _compute(node, self._quantized, self._plan)
            for call in (*self._quantized, *self._original):
                call.states.clear()  # each sample is one call from position 0
                call.release(last_use[node])

    def _waiting(self, node: Node) -> list[Node]:
        """`node`, if it is still to be quantized, with the layers that share its input and scheme."""
        plan, scheme = self._plan, self._plan.scheme(node)
        if plan.is_calibrated(node):
            return []
        return [layer for layer in self._layers if layer.args[0] is node.args[0] and plan.scheme(layer) == scheme]

    def _quantize(self, layers: list[Node], advance: Advance, is_head: bool) -> None:
        if not layers:
            return
        advance(sum(map(matrix_size, layers)))
        source, plan = layers[0].args[0], self._plan
        columns = rows_of(self._quantized, source).T.contiguous()  # [width, positions]
        inputs = Inputs(product(columns, columns))
        if is_head:  # too large to take whole, and as a tied table it must stay what it is
            for layer in layers:
                plan.put(layer, plan.quantized(layer, inputs.quantize_one))
            return
        weights = [fold(layer.args[1]) for layer in layers]
        if self._original:
            drift = product(columns, rows_of(self._original, source).T - columns)
            for index, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
                wanted = product(drift, weight)
                if residual := self._residual(layer):
                    wanted += product(
                        columns, (rows_of(self._original, residual) - rows_of(self._quantized, residual)).T
                    )
                weights[index] = weight + _CORRECTION * inputs.least_squares(wanted)
        for layer, matrix in zip(layers, inputs.quantize_together(weights, plan.scheme(layers[0])), strict=True):
            plan.put(layer, matrix)

    def _residual(self, layer: Node) -> Node | None:
        """What a layer's output is added to: the layer can make up for that one's error too."""
        users = [node for node in self._graph.nodes if layer in node.args]
        if len(users) != 1 or users[0].op != aten.add.Tensor:
            return None
        known = self._quantized[0].values
        return next((other for other in users[0].inputs() if other in known and other.shape == layer.shape), None)


def _compute(node: Node, calls: Sequence[Call], plan: Plan | None) -> None:
    """One node for every call, with the weights that `plan` gives, or the original ones."""
    if node.op is ops.store:  # all of a sample's keys are in this one call
        for call in calls:
            call.values[node] = call.values[node.args[1]]
    elif plan and node.op == aten.linear.default and plan.scheme(node) != FLOAT:
        matrix = plan.matrix(node)
        assert isinstance(matrix, Quantized)
        sweep.compute_linear(node, calls, matrix.blocks())
    elif calls:
        sweep.compute(node, calls)
