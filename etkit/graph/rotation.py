"""Orthogonal matrices that spread each channel over many, and that are cheap to apply."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    """Turns each run of `prod(sizes)` channels by the Kronecker product of one or two small matrices.

    Without `is_signed`, a vector of ones is turned into the first channel alone.
    """

    sizes: tuple[int, ...]
    is_signed: bool = False
    is_inverse: bool = False

    @classmethod
    def whole(cls, width: int, is_signed: bool = False) -> "Rotation":
        inner = min(size for size in range(1, width + 1) if width % size == 0 and size * size >= width)
        return cls((inner, width // inner) if inner < width else (width,), is_signed)

    def inverse(self) -> "Rotation":
        return replace(self, sizes=self.sizes[::-1], is_inverse=not self.is_inverse)

    def factors(self) -> list[Tensor]:
        """Each multiplies the last axis from the right. Between two, the last two axes are swapped."""
        matrices = [_spreading(size, self.is_signed) for size in self.sizes]
        return [matrix.T for matrix in matrices] if self.is_inverse else matrices


@functools.cache
@torch.inference_mode(False)
def _spreading(size: int, is_signed: bool) -> Tensor:
    """Hadamard's matrix for the size's power of two, times Hartley's for the rest: no entry is far from the mean."""
    odd = size // (size & -size)
    angles = 2 * math.pi / odd * torch.outer(torch.arange(odd), torch.arange(odd)).double()
    matrix = angles.cos() + angles.sin()
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    if is_signed:
        matrix = matrix * (torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(size)) * 2 - 1)
    return (matrix / math.sqrt(size)).float()
