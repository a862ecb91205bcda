"""DBRX keeps all of a layer's experts in three matrices, outside transformers' interface for experts."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor
from transformers.models.dbrx.modeling_dbrx import DbrxExperts

from etkit.capture.experts import part
from etkit.capture.families.base import Family
from etkit.graph.trace import mixture


class Dbrx(Family):
    @contextlib.contextmanager
    def adapted(self) -> Iterator[None]:
        with mock.patch.object(DbrxExperts, "forward", _mixture):
            yield


def _mixture(experts: Any, hidden_states: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    def expert(number: int, x: Tensor) -> Tensor:
        rows = slice(number * experts.ffn_hidden_size, (number + 1) * experts.ffn_hidden_size)
        return experts.mlp(x, *(part(matrix, rows) for matrix in (experts.mlp.w1, experts.mlp.v1, experts.mlp.w2)))

    return mixture(hidden_states.flatten(0, 1), choices, weights, experts.num_experts, expert)[None]


FAMILY = Dbrx
