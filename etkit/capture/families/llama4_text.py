"""Llama 4 gives every token to every expert, and weighs an expert's input: by zero, unless the token chose it."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from etkit.capture.experts import part, scattered
from etkit.capture.families.base import Family


class Llama4(Family):
    @contextlib.contextmanager
    def adapted(self) -> Iterator[None]:
        with mock.patch.object(Llama4TextMoe, "forward", _mixture):
            yield


def _mixture(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    rows, experts = hidden_states.flatten(0, 1), layer.experts
    logits = F.linear(rows, layer.router.weight)
    scores, choices = logits.topk(layer.router.top_k)

    def expert(number: int, x: Tensor) -> Tensor:
        gate, up = (x @ part(experts.gate_up_proj, number)).chunk(2, -1)
        return (up * experts.act_fn(gate)) @ part(experts.down_proj, number)

    results = scattered(rows[:, None] * scores.sigmoid()[..., None], choices, experts.num_experts, expert)
    return sum(results.unbind(1), layer.shared_expert(rows)), logits


FAMILY = Llama4
