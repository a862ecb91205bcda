"""GPTQ: round a matrix one input at a time, and let the inputs still to come make up for each rounding error."""

import torch
from torch import Tensor

from etkit.quantize.schemes import Quantized, Scheme, choose_scales, to_levels

_BLOCK = 64
_ROWS_AT_ONCE = 256  # of the scale search, to keep it in the processor's cache
_DAMPING = 0.02


class Inputs:
    """What a layer's calibration inputs say about the cost of errors in its weights."""

    def __init__(self, gram: Tensor) -> None:
        """`gram` is the sum of x x^T over the inputs."""
        gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-12)
        self.importance = gram.diagonal().clone()
        self._rising = self.importance.argsort(stable=True)
        self._factor = torch.linalg.cholesky(gram[self._rising][:, self._rising])

    def least_squares(self, products: Tensor) -> Tensor:
        """The matrix that best maps the inputs x to targets y, given the sum of x y^T."""
        solution = torch.empty_like(products)
        solution[self._rising] = torch.cholesky_solve(products[self._rising], self._factor)
        return solution.T

    def quantize(self, weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Levels [rows, width] and scales [rows, groups]. The inputs that matter most are rounded first."""
        width = weight.shape[1]
        group = scheme.group or width
        importance = self.importance.reshape(-1, group)
        blocks = weight.reshape(len(weight), -1, group).split(_ROWS_AT_ONCE)
        scales = torch.cat([choose_scales(block, scheme, importance) for block in blocks])[..., 0]
        # With the Gram matrix as L D L^T, input j takes over the errors of the inputs i > j by L[i, j].
        feedback = (self._factor / self._factor.diagonal()).T
        errors = weight.T[self._rising].contiguous()  # a row holds its weights until it is rounded
        levels, by_group = torch.empty_like(errors, dtype=torch.int8), scales.T.contiguous()
        groups = (self._rising // group).tolist()
        for stop in range(width, 0, -_BLOCK):
            start = max(stop - _BLOCK, 0)
            targets = torch.addmm(errors[start:stop], feedback[start:stop, stop:], errors[stop:])
            for j in range(stop - 1, start - 1, -1):
                target = targets[j - start].addmv_(errors[j + 1 : stop].T, feedback[j, j + 1 : stop])
                levels[j] = rounded = to_levels(target, by_group[groups[j]], scheme.bits)
                errors[j].addcmul_(rounded, by_group[groups[j]], value=-1)
        return levels[self._rising.argsort()].T, scales

    def quantize_one(self, weight: Tensor, scheme: Scheme) -> Quantized:
        return Quantized.pack(scheme, *self.quantize(weight, scheme))

    def quantize_together(self, weights: list[Tensor], scheme: Scheme) -> list[Quantized]:
        """Layers that share their input go through the loop as one."""
        rows = [len(weight) for weight in weights]
        levels, scales = self.quantize(torch.cat(weights), scheme)
        return [Quantized.pack(scheme, *pair) for pair in zip(levels.split(rows), scales.split(rows), strict=True)]
