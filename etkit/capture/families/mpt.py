"""MPT slices its bias by the cache's length, along an axis that has one entry."""

from typing import Any
from unittest import mock

from torch import Tensor

from etkit.capture.families.base import Family
from etkit.capture.step import Step


class WithoutLength(Family):
    """A model that branches on its cache's length, though its result doesn't depend on that."""

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        with mock.patch.object(step, "get_seq_length", lambda: 0):
            return super().decode(step, inputs, **kwargs)


FAMILY = WithoutLength
