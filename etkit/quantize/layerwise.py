"""Run the calibration samples through a graph a node at a time, quantizing each chosen layer on the way.

Every layer is so calibrated on what the quantized layers before it really give, and only one layer's weights are
in memory. The original can run alongside. Each layer is then first corrected toward the original's output, which
undoes much of the error that came before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from etkit.graph import ops, sweep
from etkit.graph.evaluate import Call, fold, reaching
from etkit.graph.ir import Condition, Graph, Node
from etkit.graph.products import product
from etkit.graph.sweep import rows_of
from etkit.progress import Advance
from etkit.quantize import routing
from etkit.quantize.gptq import Inputs
from etkit.quantize.integers import EIGHT_BITS, SEVEN_BITS, Rows
from etkit.quantize.matrices import is_routed, matrix_size
from etkit.quantize.plan import Plan
from etkit.quantize.schemes import FLOAT, Quantized

aten: Any = torch.ops.aten

_CORRECTION = 0.5  # the share of the least-squares correction that is applied: all of it fits the samples too closely
_HEAD_BLOCK = 1 << 25  # elements: each block takes a loop over its columns
_LOUDEST = 10  # times the median token's size: no token counts for more


@dataclass
class _Calls:
    """The samples that get to a node, in the quantized model and, if that runs too, in the original."""

    quantized: list[Call]
    original: list[Call]

    def reaching_both(self, node: Node) -> "_Calls":
        quantized = [call for call in self.quantized if call.reaches(node)]
        if not self.original:
            return _Calls(quantized, [])
        both = [call for call in quantized if self.original[call.number].reaches(node)]
        return _Calls(both, [self.original[call.number] for call in both])

    def drift(self, node: Node) -> Tensor:
        """What the quantized model lacks of the original's values."""
        return rows_of(self.original, node).sub_(rows_of(self.quantized, node))


class Calibration:
    def __init__(self, graph: Graph, plan: Plan, bits: int = 4) -> None:
        """For the layers of up to `bits` in an encoder, an embedder, or a decoder with logits for all positions."""
        self._graph, self._plan, self._users = graph, plan, graph.users()
        self._is_decoder = bool(graph.states)
        self._layers = {
            node for node in graph.nodes if node.op == aten.linear.default and plan.scheme(node).bits <= bits
        }
        self._matrices: dict[Node, Tensor] = {}  # float weights that were read for calibrating, until they are run
        self._rounded: dict[tuple[Node, tuple[Condition, ...], bool], Rows] = {}  # inputs that several layers read
        self.weights = sum(map(matrix_size, self._layers))

    @torch.inference_mode()
    def run(self, samples: Sequence[sweep.Inputs], with_original: bool, advance: Advance) -> None:
        """`samples` are the inputs of one call each. `advance` counts their weights."""

        def new_calls() -> list[Call]:
            return [Call(self._graph, sample, {}, number) for number, sample in enumerate(samples)]

        has_experts = any(map(is_routed, self._layers))  # the original's tokens would choose others
        calls = _Calls(new_calls(), new_calls() if with_original and not has_experts else [])
        head = self._graph.head().module if self._is_decoder else None
        last_use = self._graph.last_uses()
        last = max(index for index, node in enumerate(self._graph.nodes) if node in self._layers)
        for node in self._graph.nodes[: last + 1]:
            if node in self._layers and not self._plan.is_calibrated(node):
                layers = self._siblings(node)
                advance(sum(map(matrix_size, layers)))
                self._quantize(layers, calls.reaching_both(node), is_head=node.module == head)
            if node.module == head and node.op == aten.linear.default and self._plan.scheme(node) != FLOAT:
                continue  # nothing needs the logits
            self._compute(node, reaching(calls.original, node), is_original=True)
            self._compute(node, reaching(calls.quantized, node), is_original=False)
            for call in (*calls.quantized, *calls.original):
                call.states.clear()  # each sample is one call from position 0
                call.release(last_use[node])
            self._rounded = {key: rows for key, rows in self._rounded.items() if key[0] not in last_use[node]}

    def _siblings(self, first: Node) -> list[Node]:
        """`first`, with the layers that share its input, its scheme and its branch."""
        readers = [layer for layer in self._users[first.args[0]] if layer in self._layers and layer.when == first.when]
        return [layer for layer in readers if self._plan.scheme(layer) == self._plan.scheme(first)]

    def _quantize(self, layers: Sequence[Node], calls: _Calls, is_head: bool) -> None:
        if not calls.quantized:  # no sample takes their branch, so they are rounded to nearest
            return
        source, plan = layers[0].args[0], self._plan
        rows = rows_of(calls.quantized, source)
        sizes = rows.norm(dim=1, keepdim=True)
        shares = (_LOUDEST * sizes.median() / sizes).clamp(max=1).nan_to_num(1)

        def columns(tensor: Tensor) -> Rows:
            return Rows.of_columns(tensor.mul_(shares), SEVEN_BITS)

        channels = columns(rows)
        inputs = Inputs(channels)
        if is_head:  # too large to take whole, and as a tied table it must stay what it is
            for layer in layers:
                plan.put(layer, plan.quantized(layer, inputs.quantize, _HEAD_BLOCK))
            return
        weights = [fold(layer.args[1]) for layer in layers]
        together, wanted = torch.cat(weights), None  # layers that share their input go through the loop as one
        if calls.original:
            self._matrices |= dict(zip(layers, weights, strict=True))
            drift = calls.drift(source)
            if residual := self._residual(layers, calls.quantized[0]):
                lacking = Rows.of(drift, SEVEN_BITS).times(Rows.of(together)).add_(calls.drift(residual))
                wanted = channels.times(columns(lacking))
            else:  # such layers have more outputs than inputs, so this order is less work
                wanted = product(channels.times(columns(drift)), together)
            wanted *= _CORRECTION
        matrix, start = inputs.quantize(together, plan.scheme(layers[0]), wanted), 0
        for layer, weight in zip(layers, weights, strict=True):
            plan.put(layer, matrix.rows(slice(start, start + len(weight))))
            start += len(weight)

    def _residual(self, layers: Sequence[Node], call: Call) -> Node | None:
        """What a lone layer's output is added to: the layer can make up for that one's error too."""
        layer, users = layers[0], self._users[layers[0]]
        if len(layers) != 1 or len(users) != 1 or users[0].op != aten.add.Tensor or users[0].when != layer.when:
            return None
        return next((other for other in users[0].inputs() if other in call.values and other.shape == layer.shape), None)

    def _compute(self, node: Node, calls: Sequence[Call], is_original: bool) -> None:
        if not calls:
            return
        if node.op is ops.store:  # all of a sample's keys are in this one call
            for call in calls:
                call.values[node] = call.values[node.args[1]]
        elif node.op in routing.RULES:
            routing.RULES[node.op](node, calls)
        elif node.op is ops.attend and node.args[1].op is ops.store:
            for call in calls:
                _attend(node, call)
        elif node.op == aten.linear.default and self._plan.scheme(node) != FLOAT:
            sweep.distribute(node, calls, self._product(node, calls, is_original))
        else:
            sweep.compute(node, calls)

    def _product(self, node: Node, calls: Sequence[Call], is_original: bool) -> Tensor:
        """The original's is in integers too, which are far finer than what it is compared with.

        Its inputs are the side with seven bits: their errors average out over the tokens, and the weights' would not.
        """
        source = node.args[0]
        if is_original:
            weights = Rows.of(self._matrices.pop(node) if node in self._matrices else fold(node.args[1]))
        else:
            matrix = self._plan.matrix(node)
            assert isinstance(matrix, Quantized)
            if matrix.scheme.group:
                return sweep.linear(node, rows_of(calls, source), matrix.blocks())
            weights = Rows(matrix.levels(), matrix.scales)
        key = source, node.when, is_original
        if key not in self._rounded:
            self._rounded[key] = Rows.of(rows_of(calls, source), SEVEN_BITS if is_original else EIGHT_BITS)
        return sweep.with_bias(node, self._rounded[key].times(weights))


def _attend(node: Node, call: Call) -> None:
    """A call may hold several sequences of one length, each from position 0."""
    query, keys, values, mask = (call.values[source] for source in node.args[:4])
    length = int(call.inputs[1][-1]) + 1  # by its last position
    keys, values = (x[0].unflatten(1, (-1, length)).transpose(0, 1) for x in (keys, values))
    query = query.reshape(-1, length, *query.shape[2:])
    softcap, bias, sinks = node.args[4:]

    def by_sequence(x: Node | None) -> Tensor | None:
        if x is None:
            return None
        return fold(x) if x.fixed else call.values[x][0].unflatten(1, (-1, length)).transpose(0, 1)

    result = sweep.attend(query, keys, values, mask[:, :, :length], softcap, by_sequence(bias), by_sequence(sinks))
    call.values[node] = result.flatten(0, 1)[None]
