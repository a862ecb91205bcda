"""Products in int8, as the runtime computes them: twice as fast as in float32 with AVX2, and four times with VNNI."""

from dataclasses import dataclass

import torch
from torch import Tensor

from etkit.graph.products import product

# Without VNNI, x86 adds each pair of products in 16 bits. That is exact while one side keeps to seven.
EIGHT_BITS, SEVEN_BITS = 127, 63

_HAS_VNNI = bool(torch.cpu.get_capabilities().get("avx512_vnni"))
_HAS_AVX2 = bool(torch.cpu.get_capabilities().get("avx2")) and torch.backends.mkldnn.is_available()
_MOST_TERMS = 1 << 17  # that int32 can add up
_SLAB = 128  # rows that stay in the processor's cache over several steps


@dataclass
class Rows:
    """A matrix in int8, with a scale for each row."""

    levels: Tensor
    scales: Tensor  # [rows, 1]

    @classmethod
    def of(cls, matrix: Tensor, largest: int = EIGHT_BITS) -> "Rows":
        rows = cls(torch.empty(matrix.shape, dtype=torch.int8), torch.empty(len(matrix), 1))
        for slab, levels, scales in zip(*(x.split(_SLAB) for x in (matrix, rows.levels, rows.scales)), strict=True):
            scales.copy_(_step(slab.abs().amax(1, keepdim=True), largest))
            levels.copy_((slab / scales).round_())
        return rows

    @classmethod
    def of_columns(cls, matrix: Tensor, largest: int) -> "Rows":
        """As `of(matrix.T)`."""
        slabs = matrix.split(_SLAB)
        scales = _step(torch.stack([slab.abs().amax(0) for slab in slabs]).amax(0), largest)
        levels = torch.empty(matrix.T.shape, dtype=torch.int8)
        for slab, columns in zip(slabs, levels.split(_SLAB, 1), strict=True):
            columns.copy_((slab / scales).round_().to(torch.int8).T)
        return cls(levels, scales[:, None])

    def __getitem__(self, rows: slice | Tensor) -> "Rows":
        return Rows(self.levels[rows], self.scales[rows])

    def norms(self) -> Tensor:
        return torch.cat([slab.float().norm(dim=1) for slab in self.levels.split(_SLAB)]) * self.scales[:, 0]

    def times(self, other: "Rows") -> Tensor:
        """`self @ other.T`. It is quickest where either keeps to seven bits."""
        is_of_matrices = min(*self.levels.shape, len(other.levels)) > 1  # a vector's strides are ambiguous to oneDNN
        in_integers = is_of_matrices and self.levels.shape[1] <= _MOST_TERMS
        if in_integers and _HAS_VNNI:
            sums = torch._int_mm(self.levels, other.levels.T)
            columns_scaled = sums.view(torch.float32).copy_(sums).mul_(other.scales.T)
        elif in_integers and _HAS_AVX2 and (zero := _safe_zero(self.levels, other.levels)):
            columns_scaled = _in_pairs(self.levels, zero, other)
        else:
            columns_scaled = product(self.levels.float(), other.levels.float()).mul_(other.scales.T)
        return columns_scaled.mul_(self.scales)


def _step(peaks: Tensor, largest: int) -> Tensor:
    return peaks.clamp(min=1e-20) / largest


def _safe_zero(left: Tensor, right: Tensor) -> int | None:
    """What to add to `left` to make it unsigned, if a pair of products then fits in 16 bits."""

    def has_seven_bits(levels: Tensor) -> bool:
        return bool(levels.amin() >= -SEVEN_BITS and levels.amax() <= SEVEN_BITS)

    if has_seven_bits(right):
        return EIGHT_BITS
    return SEVEN_BITS if has_seven_bits(left) else None


def _in_pairs(levels: Tensor, zero: int, other: Rows) -> Tensor:
    """`levels @ other.T` through oneDNN, as `torch._int_mm` is a plain loop without VNNI."""
    packed = torch.ops.onednn.qlinear_prepack(other.levels, list(levels.shape))
    unsigned, scales = levels.view(torch.uint8) + zero, other.scales.flatten()
    no_zeros = torch.zeros(len(scales), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, zero, packed, scales, no_zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
