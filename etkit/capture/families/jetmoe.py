"""JetMoE has experts in its attention too, and sorts their tokens by itself."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor
from transformers.models.jetmoe.modeling_jetmoe import JetMoeMoA, JetMoeMoE

from etkit.capture.experts import part, scattered
from etkit.capture.families.base import Family
from etkit.graph.trace import mixture

_Routing = tuple[Tensor, Tensor]  # choices, and their weights


class JetMoe(Family):
    @contextlib.contextmanager
    def adapted(self) -> Iterator[None]:
        with (
            mock.patch.object(JetMoeMoE, "forward", _feed_forward),
            mock.patch.multiple(JetMoeMoA, map=_queries, reduce=_attended),
        ):
            yield


def _routing(layer: Any, x: Tensor) -> _Routing:
    scores, choices = layer.router.layer(x[0]).topk(layer.router.top_k)
    return choices, scores.softmax(-1)


def _linear(stack: Any, number: int, x: Tensor) -> Tensor:
    return F.linear(x, part(stack.weight, number))


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    def expert(number: int, rows: Tensor) -> Tensor:
        gate, up = _linear(layer.input_linear, number, rows).chunk(2, -1)
        return _linear(layer.output_linear, number, layer.activation(gate) * up)

    return mixture(x[0], *_routing(layer, x), layer.router.num_experts, expert)[None] + layer.bias


def _queries(layer: Any, x: Tensor) -> tuple[Tensor, None, _Routing]:
    choices, weights = _routing(layer, x)
    rows = x[0, :, None].expand(-1, layer.top_k, -1)
    queries = scattered(rows, choices, layer.num_experts, lambda *given: _linear(layer.input_linear, *given))
    return queries[None], None, (choices, weights)


def _attended(layer: Any, x: Tensor, routing: _Routing) -> Tensor:
    choices, weights = routing
    results = scattered(x[0], choices, layer.num_experts, lambda *given: _linear(layer.output_linear, *given))
    return (weights[:, None] @ results).transpose(0, 1) + layer.bias


FAMILY = JetMoe
