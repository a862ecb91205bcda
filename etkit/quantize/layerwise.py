"""Run the calibration samples through the decoder a node at a time, quantizing each int4 layer on the way.

Every layer is so calibrated on what the quantized layers before it really give, and only one layer's weights are
in memory. Where it is affordable the float model runs alongside, and each layer is first corrected toward the
float model's output, which undoes much of the error that came before it.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etkit.graph import ops
from etkit.graph.evaluate import Call, fold, unread
from etkit.graph.ir import Graph, Node
from etkit.progress import Advance
from etkit.quantize.gptq import Inputs
from etkit.quantize.plan import Plan, matrix_key, matrix_size
from etkit.quantize.schemes import Quantized, round_to_nearest

aten: Any = torch.ops.aten


def calibrated_nodes(graph: Graph, plan: Plan) -> list[Node]:
    """The graph's nodes up to its last int4 linear layer."""
    last = max((index for index, node in enumerate(graph.nodes) if _is_int4(node, plan)), default=-1)
    return graph.nodes[: last + 1]


def _is_int4(node: Node, plan: Plan) -> bool:
    return node.op == aten.linear.default and plan.scheme(node).bits == 4


@torch.inference_mode()
def calibrate(graph: Graph, samples: Sequence[Tensor], plan: Plan, correct: bool, advance: Advance) -> None:
    """`samples` are the decoder's first inputs: ids, or embeddings."""

    def start() -> list[Call]:
        return [Call(graph, [sample, torch.arange(sample.shape[1])], {}) for sample in samples]

    nodes = calibrated_nodes(graph, plan)
    quantized, original = start(), start() if correct else []
    last_use = graph.last_uses()
    tables = {matrix_key(node) for node in graph.nodes if node.op == aten.embedding.default and matrix_size(node)}
    for node in nodes:
        if _is_int4(node, plan) and not plan.is_calibrated(node):
            scheme = plan.scheme(node)
            layers = [n for n in nodes if _is_int4(n, plan) and n.args[0] is node.args[0] and plan.scheme(n) == scheme]
            _quantize(layers, quantized, original, plan, matrix_key(node) in tables, graph)
        if node is not nodes[-1]:
            _compute(node, original, None)
            _compute(node, quantized, plan)
        for call in (*quantized, *original):
            call.states.clear()  # each sample is one call from position 0
            call.release(last_use[node])
        advance(matrix_size(node) if node.op == aten.linear.default else 0)


def _compute(node: Node, calls: Sequence[Call], plan: Plan | None) -> None:
    if not calls:
        return
    values = {}
    if plan and node.op == aten.linear.default and plan.scheme(node).bits < 32:
        matrix = plan.matrix(node)
        assert isinstance(matrix, Quantized)
        values[node.args[1]] = matrix.dequantized()
    read = unread if node.op == aten.embedding.default else fold
    values |= {source: read(source) for source in node.inputs() if source.fixed and source not in values}
    for call in calls:
        if node.op is ops.store:  # all of a sample's keys are in this one call
            call.values[node] = call.values[node.args[1]]
        else:
            call.compute(node, values.__getitem__)


def _quantize(
    layers: list[Node], quantized: Sequence[Call], original: Sequence[Call], plan: Plan, tied: bool, graph: Graph
) -> None:
    source = layers[0].args[0]
    width = source.shape[-1]
    gram = torch.zeros(width, width)
    skip = int(os.environ.get("SKIP", 0))
    for call in quantized:
        rows = call.values[source].reshape(-1, width)[skip:]
        gram.addmm_(rows.T, rows)
    inputs = Inputs(gram)
    del gram
    if layers[0].shape[-1] == graph.output.shape[-1] and len(layers) == 1:  # the head: too large to take whole
        rounding = (
            functools.partial(round_to_nearest, importance=inputs.importance)
            if tied and not os.environ.get("TIEDG")
            else inputs.quantize_one
        )
        plan.put(layers[0], plan.matrix(layers[0], rounding))
        return
    weights = [fold(layer.args[1]) for layer in layers]
    if original:
        drift = torch.zeros(width, width)
        for call, exact in zip(quantized, original, strict=True):
            rows = call.values[source].reshape(-1, width)[skip:]
            drift.addmm_(rows.T, exact.values[source].reshape(-1, width)[skip:] - rows)
        products = [drift @ weight.T for weight in weights]
        if os.environ.get("RES"):
            users = [n for n in graph.nodes if layers[0] in n.inputs()]
            if len(users) == 1 and users[0].op == aten.add.Tensor:
                other = next(n for n in users[0].inputs() if n is not layers[0])
                for call, exact in zip(quantized, original, strict=True):
                    rows = call.values[source].reshape(-1, width)[skip:]
                    products[0].addmm_(rows.T, (exact.values[other] - call.values[other])[0, skip:])
        weights = [
            weight + float(os.environ.get("ALPHA", 1)) * inputs.least_squares(p)
            for weight, p in zip(weights, products, strict=True)
        ]
    for layer, matrix in zip(layers, inputs.quantize_together(weights, plan.scheme(layers[0])), strict=True):
        plan.put(layer, matrix)
