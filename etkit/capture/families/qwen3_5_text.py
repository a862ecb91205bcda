"""Qwen3.5's text model: most layers keep a matrix by the gated delta rule, in place of keys and values."""

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5

from etkit.capture.attention import Step
from etkit.capture.families.base import Family
from etkit.graph import ops
from etkit.graph.trace import emit_several


class Qwen35(Family):
    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        # transformers' version loops over the sequence, which a graph of any length can't.
        with mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", functools.partial(_delta_rule, step)):
            return super().decode(step, inputs, **kwargs)


def _delta_rule(
    step: Step, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    heads, size = value.shape[2:]

    def for_each_value_head(x: Tensor) -> Tensor:
        return torch.stack([x] * (heads // x.shape[2]), dim=3).flatten(2, 3)

    query, key = (modeling_qwen3_5.l2norm(x.float()) for x in (query, key))
    query, key = for_each_value_head(query * query.shape[-1] ** -0.5), for_each_value_head(key)
    state = step.recall(step.recurrent_name, (1, heads, key.shape[-1], size), torch.float32)
    inputs = [x.float().transpose(1, 2) for x in (query, key, value, g.exp(), beta)]
    output, state = emit_several(ops.delta_rule, state, *inputs, like=[inputs[2], state])
    return output.transpose(1, 2).to(value.dtype), state


FAMILY = Qwen35
