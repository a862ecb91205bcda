"""What a graph's activations look like, from one short pass with float weights."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from etkit.graph import ops, sweep
from etkit.graph.evaluate import Call, row_blocks
from etkit.graph.ir import Graph, Node
from etkit.quantize.matrices import matrix_key, matrix_of

aten: Any = torch.ops.aten

_MOST_MAGNIFIED = 4  # a token that the survey didn't see may be loud in a channel that was quiet


@dataclass
class Channels:
    """One input, and the layers that read it."""

    activations: Tensor  # each channel's usual size
    weights: Tensor  # the sum of squares in each channel's column
    span: float  # a token's range, in its root mean squares: int8 divides that into 255 steps

    def balancing_scales(self) -> Tensor:
        """Activations over these, and weights times them, make the rounding of both cost least."""
        activations, weights = (
            squares + squares.median() / 4 + 1e-20  # a channel that was quiet here may not always be
            for squares in (self.activations.square(), self.weights)
        )
        logs = (activations / weights).log() / 4
        return (logs - logs.median()).exp().clamp(min=1 / _MOST_MAGNIFIED)

    def imbalance(self) -> float:
        """How many times less noise those scales would give."""
        return self.noise() / (self.noise(self.balancing_scales()) + 1e-30)

    def noise(self, scales: Tensor | float = 1) -> float:
        """What rounding adds to the layers' outputs, up to a constant, once the scaled channels are rotated."""
        return float((self.activations / scales).square().sum() * (self.weights * scales**2).sum())


@dataclass
class Survey:
    inputs: dict[str, Channels] = field(default_factory=dict)  # by matrix; layers with one input have the same
    scores: list[float] = field(default_factory=list)  # of each attention over a cache, in order


def score_size(query: Tensor, keys: Tensor) -> float:
    """The largest sum of magnitudes in a score, which its rounding error follows."""
    by_head = query.abs().transpose(1, 2).unflatten(1, (keys.shape[1], -1))
    return float((by_head @ keys.abs().mT.unsqueeze(2)).max())


def survey(graph: Graph, sequences: Sequence[Sequence[sweep.Inputs]], wanted: Collection[str]) -> Survey:
    """`wanted` are the keys of the matrices whose inputs matter."""
    by_input: dict[Node, Channels] = {}
    found, scores = {}, []

    def compute(node: Node, calls: Sequence[Call]) -> None:
        if node.op is ops.attend and graph.states:
            query, keys = node.args[:2]
            scores.append(max(score_size(call.values[query], call.values[keys]) for call in calls))
        if node.op != aten.linear.default or not matrix_of(node) or matrix_key(node) not in wanted:
            sweep.compute(node, calls)
            return
        if node.args[0] not in by_input:
            by_input[node.args[0]] = _measured(sweep.rows_of(calls, node.args[0]))
        channels = found[matrix_key(node)] = by_input[node.args[0]]

        def counted(block: Tensor) -> Tensor:
            channels.weights += block.square().sum(0)
            return block

        sweep.compute_linear(node, calls, map(counted, row_blocks(node.args[1])))

    sweep.sweep(graph, sequences, compute)
    return Survey({key: channels for key, channels in found.items() if math.isfinite(channels.noise())}, scores)


def _measured(rows: Tensor) -> Channels:
    """Every token counts the same, as each is rounded by its own range. A first one can be a thousand times larger."""
    sizes = rows.square().mean(1, keepdim=True).sqrt() + 1e-20
    even = rows / sizes
    span = (even.amax(1) - even.amin(1)).square().mean().sqrt()
    return Channels(even.square().mean(0).sqrt() * sizes.median(), torch.zeros(rows.shape[1]), float(span))
