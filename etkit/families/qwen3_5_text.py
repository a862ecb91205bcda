"""Qwen3.5's text model: most layers keep a matrix by the gated delta rule, in place of keys and values."""

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5

from etkit.families.base import Family
from etkit.graph import ops
from etkit.graph.attention import Step
from etkit.graph.trace import emit


class Qwen35(Family):
    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        # transformers' version loops over the sequence, which a graph of any length can't.
        with mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", functools.partial(_delta_rule, step)):
            return super().decode(step, inputs, **kwargs)


def _delta_rule(
    step: Step, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    _, length, heads, size = value.shape
    query, key = (modeling_qwen3_5.l2norm(x.float()) for x in (query, key))
    query, key = (
        torch.stack([x] * (heads // x.shape[2]), dim=3).flatten(2, 3) for x in (query * query.shape[-1] ** -0.5, key)
    )
    state = step.recall(step.recurrent_name, (1, heads, key.shape[-1], size), torch.float32)
    inputs = (x.float().transpose(1, 2) for x in (query, key, value, g.exp(), beta))
    both = emit(ops.delta_rule, state, *inputs, shape=(1, heads, length + key.shape[-1], size), dtype=torch.float32)
    return both[:, :, :length].transpose(1, 2).to(value.dtype), both[:, :, length:]


FAMILY = Qwen35
