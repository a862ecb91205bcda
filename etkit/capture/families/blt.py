"""The Byte Latent Transformer can't be exported, and would fail for a reason that says nothing of why."""

from typing import Any

from torch import Tensor

from etkit.capture.families.base import Family
from etkit.capture.step import Step
from etkit.errors import UnsupportedError


class Blt(Family):
    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        raise UnsupportedError("its patcher groups bytes by their entropy, so a call's shapes depend on its data")


FAMILY = Blt
