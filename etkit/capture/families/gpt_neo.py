"""GPT-Neo has a mask of its own in each layer, which it cuts as if the cache ended with the last query."""

import functools
from typing import Any
from unittest import mock

from torch import Tensor
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention

from etkit.capture.attention import attend
from etkit.capture.families.base import Family
from etkit.capture.step import Step


class GptNeo(Family):
    def attends_by_itself(self) -> bool:
        return False

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        with mock.patch.object(GPTNeoSelfAttention, "_attn", functools.partialmethod(_attend, step)):
            return super().decode(step, inputs, **kwargs)


def _attend(layer: Any, step: Step, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, None]:
    window = int(layer.bias[0, 0, -1].sum())
    return attend(layer, query, key, value, step.mask(window), scaling=1.0)[0].transpose(1, 2), None


FAMILY = GptNeo
