"""The weight formats that XNNPACK accelerates on Arm and x86, all symmetric and used with int8 activations."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from etkit.graph.evaluate import row_slices

_SMALLEST_SCALE = 1e-12  # XNNPACK rejects a scale that is zero or subnormal
_STEP = 0.34  # standard deviations between 16 levels, for the least error in normal weights
_LEAST = 0.5  # of the step that would clip nothing: a row may not be normal after all
_CLIPPING = (1.0, 0.94, 0.88, 0.82, 0.76, 0.68)  # the shares of a group's range that the scale search tries


@dataclass(frozen=True)
class Scheme:
    bits: int  # 32 is float
    group: int | None = None  # inputs to a scale; None is one scale for each output channel

    def __str__(self) -> str:
        if self.bits == 32:
            return "float32"
        return f"int{self.bits}/{self.group}" if self.group else f"int{self.bits}"

    def fitted(self, width: int) -> "Scheme":
        """The nearest scheme that a matrix of this input width can have, and never a less exact one."""
        if self.bits != 4:
            return self
        if self.group is None:
            return self if width % 2 == 0 else INT8
        return next((Scheme(4, group) for group in range(self.group, 0, -32) if width % group == 0), INT8)

    def size(self, rows: int, width: int) -> int:
        """Bytes, with the scales."""
        if self.bits == 32:
            return rows * width * 4
        scales = 2 * width // self.group if self.group else 4
        return rows * (width * self.bits // 8 + scales)


FLOAT, INT8 = Scheme(32), Scheme(8)


@dataclass
class Quantized:
    """A matrix as the file holds it."""

    scheme: Scheme
    data: Tensor  # int8 [rows, width]; or uint8 [rows, width / 2] of q + 8, low nibble first
    scales: Tensor  # [rows, groups]: bfloat16 for groups, float32 for channels

    @classmethod
    def pack(cls, scheme: Scheme, levels: Tensor, scales: Tensor) -> "Quantized":
        data = levels.to(torch.int8).contiguous()
        if scheme.bits == 4:
            nibbles = (data + 8).view(torch.uint8)
            data = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        return cls(scheme, data.contiguous(), scales.to(torch.bfloat16 if scheme.group else torch.float32).contiguous())

    def rows(self, rows: slice | Tensor) -> "Quantized":
        return Quantized(self.scheme, self.data[rows], self.scales[rows])

    def blocks(self) -> Iterator[Tensor]:
        """Dequantized, a block of rows at a time."""
        return (self.rows(rows).dequantized() for rows in row_slices(*self.data.shape))

    def levels(self) -> Tensor:
        if self.scheme.bits == 8:
            return self.data
        return torch.stack([self.data & 15, self.data >> 4], -1).view(torch.int8).flatten(1) - 8

    def dequantized(self) -> Tensor:
        return self.levels().reshape(*self.scales.shape, -1).float().mul_(self.scales[..., None]).flatten(1)


def to_levels(weight: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (weight / scales).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def choose_scales(groups: Tensor, scheme: Scheme, importance: Tensor | None) -> Tensor:
    """Scales [..., 1] for weights [..., group]. With `importance` for each input, those of least weighted error."""

    def storable(scales: Tensor) -> Tensor:
        scales = scales.clamp(min=_SMALLEST_SCALE)
        return scales.bfloat16().float() if scheme.group else scales

    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if scheme.bits == 8:
        return storable(torch.maximum(-low, high) / 127)
    full_range = torch.maximum(low / -8, high / 7)
    if importance is None:
        return storable(full_range)
    if not scheme.group:  # a rotated row is close to normal, so its best step is known
        spread = groups.norm(dim=-1, keepdim=True) / groups.shape[-1] ** 0.5
        return storable(torch.maximum(torch.minimum(_STEP * spread, full_range), full_range * _LEAST))
    best, least = full_range, torch.full_like(full_range, torch.inf)
    for share in _CLIPPING:
        scales = storable(full_range * share)
        error = to_levels(groups, scales, 4).mul_(scales).sub_(groups).square_().mul_(importance).sum(-1, keepdim=True)
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    return best


def round_to_nearest(weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Quantized:
    groups = weight.reshape(len(weight), -1, scheme.group or weight.shape[1])
    scales = choose_scales(groups, scheme, None if importance is None else importance.reshape(groups.shape[1:]))
    return Quantized.pack(scheme, to_levels(groups, scales, scheme.bits).flatten(1), scales[..., 0])
