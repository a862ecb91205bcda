"""Products in int8, as the runtime computes them. With VNNI they are four times as fast as in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from etkit.graph.products import product

_HAS_FAST_INTEGERS = bool(torch.cpu.get_capabilities().get("avx512_vnni"))
_MOST_TERMS = 2**31 // 127**2  # that int32 can add up


@dataclass
class Rows:
    """A matrix in int8, with a scale for each row."""

    levels: Tensor
    scales: Tensor  # [rows, 1]

    @classmethod
    def of(cls, matrix: Tensor) -> "Rows":
        low, high = matrix.amin(1, keepdim=True), matrix.amax(1, keepdim=True)
        scales = torch.maximum(-low, high).clamp(min=1e-20) / 127
        return cls((matrix / scales).round_().to(torch.int8), scales)

    def times(self, other: "Rows") -> Tensor:
        """`self @ other.T`."""
        if _HAS_FAST_INTEGERS and self.levels.shape[1] <= _MOST_TERMS:
            sums = torch._int_mm(self.levels, other.levels.T)
            sums = sums.view(torch.float32).copy_(sums)
        else:
            sums = product(self.levels.float(), other.levels.float())
        return sums.mul_(self.scales).mul_(other.scales.T)
