"""Run the calibration samples through the decoder a node at a time, quantizing each int4 layer on the way.

Every layer is so calibrated on what the quantized layers before it really give, and only one layer's weights are
in memory. The float model can run alongside. Each layer is then first corrected toward the float model's output,
which undoes much of the error that came before it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etkit.graph import ops
from etkit.graph.evaluate import Call, fold, unread
from etkit.graph.ir import Graph, Node
from etkit.progress import Advance
from etkit.quantize.gptq import Inputs, product
from etkit.quantize.plan import Plan, matrix_of, matrix_size
from etkit.quantize.schemes import FLOAT, Quantized

aten: Any = torch.ops.aten

_CORRECTION = 0.6  # the share of the least-squares correction that is applied: all of it fits the samples too closely


class Calibration:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        """`graph` is the decoder, with logits for all positions."""
        self._graph, self._plan = graph, plan
        self._layers = [node for node in graph.nodes if node.op == aten.linear.default and plan.scheme(node) != FLOAT]
        self._quantized: list[Call] = []
        self._original: list[Call] = []
        self.weights = sum(matrix_size(layer) for layer in self._layers if plan.scheme(layer).bits == 4)

    @torch.inference_mode()
    def run(self, samples: Sequence[Tensor], with_original: bool, advance: Advance) -> None:
        """`samples` are the decoder's first inputs: ids, or embeddings. `advance` counts int4 weights."""
        for calls in (self._quantized, self._original)[: 1 + with_original]:
            calls += [Call(self._graph, [sample, torch.arange(sample.shape[1])], {}) for sample in samples]
        heads = [layer for layer in self._layers if layer.module == self._graph.head().module]
        last_use = self._graph.last_uses()
        for node in self._graph.nodes[: self._graph.nodes.index(self._layers[-1]) + 1] if self._layers else ():
            if node in heads:  # nothing needs the logits
                for layer in heads:
                    self._quantize(self._waiting(layer), advance, is_head=True)
                return
            if node in self._layers:
                self._quantize(self._waiting(node), advance, is_head=False)
            compute(node, self._original, None)
            compute(node, self._quantized, self._plan)
            for call in (*self._quantized, *self._original):
                call.states.clear()  # each sample is one call from position 0
                call.release(last_use[node])

    def _waiting(self, node: Node) -> list[Node]:
        """`node`, if it is still to be quantized, with the layers that share its input and scheme."""
        plan, scheme = self._plan, self._plan.scheme(node)
        if scheme.bits != 4 or plan.is_calibrated(node):
            return []
        return [layer for layer in self._layers if layer.args[0] is node.args[0] and plan.scheme(layer) == scheme]

    def _quantize(self, layers: list[Node], advance: Advance, is_head: bool) -> None:
        if not layers:
            return
        advance(sum(map(matrix_size, layers)))
        source, plan = layers[0].args[0], self._plan
        columns = _rows(self._quantized, source).T.contiguous()  # [width, positions]
        inputs = Inputs(product(columns, columns))
        if is_head:  # too large to take whole, and as a tied table it must stay what it is
            for layer in layers:
                plan.put(layer, plan.quantized(layer, inputs.quantize_one))
            return
        weights = [fold(layer.args[1]) for layer in layers]
        if self._original:
            drift = product(columns, _rows(self._original, source).T - columns)
            for index, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
                wanted = product(drift, weight)
                if residual := self._residual(layer):
                    wanted += product(columns, (_rows(self._original, residual) - _rows(self._quantized, residual)).T)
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


def _rows(calls: Sequence[Call], node: Node) -> Tensor:
    return torch.cat([call.values[node].reshape(-1, node.shape[-1]) for call in calls])


def compute(node: Node, calls: Sequence[Call], plan: Plan | None) -> None:
    """One node for every call, with the weights that `plan` gives, or the original ones."""
    if not calls:
        return
    if node.op == aten.linear.default and matrix_of(node):
        matrix = plan.matrix(node) if plan else fold(node.args[1])
        rows = product(_rows(calls, node.args[0]), matrix.dequantized() if isinstance(matrix, Quantized) else matrix)
        if bias := (*node.args, None)[2]:
            rows += fold(bias)
        shapes = [call.values[node.args[0]].shape[:-1] for call in calls]
        for call, shape, part in zip(calls, shapes, rows.split([shape.numel() for shape in shapes]), strict=True):
            call.values[node] = part.reshape(*shape, -1)
        return
    read = unread if node.op == aten.embedding.default else fold
    fixed = {source: read(source) for source in node.inputs() if source.fixed}
    for call in calls:
        if node.op is ops.store:  # all of a sample's keys are in this one call
            call.values[node] = call.values[node.args[1]]
        else:
            call.compute(node, fixed.__getitem__)
