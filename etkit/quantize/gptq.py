"""GPTQ: round a matrix one input at a time, and let the inputs still to come make up for each rounding error."""

import torch
from torch import Tensor

from etkit.graph.products import product
from etkit.quantize.schemes import Quantized, Scheme, choose_scales, to_levels

_PANEL, _BLOCK = 512, 32  # inputs whose shares of earlier errors are worked out in one product
_ROWS_AT_ONCE = 256  # of the scale search, to keep it in the processor's cache
_DAMPING = 0.2  # a few thousand samples say little of a wide layer's rarer directions


class Inputs:
    """What a layer's calibration inputs say about the cost of errors in its weights."""

    def __init__(self, gram: Tensor) -> None:
        """`gram` is the sum of x x^T over the inputs."""
        gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-12)
        self.importance = gram.diagonal().clone()
        self._rising = self.importance.argsort(stable=True)
        self._factor = _cholesky(gram[self._rising].index_select(1, self._rising))

    def quantize(self, weight: Tensor, scheme: Scheme, wanted: Tensor | None = None) -> Quantized:
        """The inputs that matter most are rounded first.

        `wanted` is the sum of x y^T, for a y that the layer should add to its outputs as well as least squares can.
        """
        width = weight.shape[1]
        group = scheme.group or width
        blocks = weight.reshape(len(weight), -1, group).split(_ROWS_AT_ONCE)
        importance = self.importance.reshape(-1, group)
        scales = torch.cat([choose_scales(block, scheme, importance) for block in blocks])[..., 0]
        # With the Gram matrix as L L^T, input j takes over the error of each input i > j by L[i, j] / L[j, j].
        factor, diagonal = self._factor, self._factor.diagonal()
        errors = weight.T.contiguous()[self._rising]  # a row holds its weights until it is rounded
        targets = errors.clone()
        if wanted is not None:
            targets += torch.linalg.solve_triangular(factor, wanted[self._rising], upper=False) / diagonal[:, None]
        levels, steps = torch.empty_like(errors, dtype=torch.int8), scales.T.contiguous()
        groups = (self._rising // group).tolist()
        for first, last in _from_the_end(0, width, _PANEL):
            shares = (factor[first:, first:last] / diagonal[first:last]).T.contiguous()
            targets[first:last] += product(shares[:, last - first :], errors[last:].T)
            for start, stop in _from_the_end(first, last, _BLOCK):
                own = shares[start - first : stop - first]
                targets[start:stop].addmm_(own[:, stop - first : last - first], errors[stop:last])
                for j in range(stop - 1, start - 1, -1):
                    target = targets[j].addmv_(errors[j + 1 : stop].T, own[j - start, j + 1 - first : stop - first])
                    levels[j] = rounded = to_levels(target, steps[groups[j]], scheme.bits)
                    errors[j].addcmul_(rounded, steps[groups[j]], value=-1)
        return Quantized.pack(scheme, levels[self._rising.argsort()].T, scales)


def _from_the_end(start: int, stop: int, size: int) -> list[tuple[int, int]]:
    return [(max(end - size, start), end) for end in range(stop, start, -size)]


def _cholesky(matrix: Tensor) -> Tensor:
    """In place, and in panels: most of the work is then in products, which are several times as fast as LAPACK's."""
    for start in range(0, len(matrix), _PANEL):
        stop = start + _PANEL
        panel = matrix[start:, start:stop] - product(matrix[start:, :start], matrix[start:stop, :start])
        corner = torch.linalg.cholesky(panel[:_PANEL])
        matrix[start:stop, start:stop], matrix[start:stop, stop:] = corner, 0
        matrix[stop:, start:stop] = torch.linalg.solve_triangular(corner.T, panel[_PANEL:], upper=True, left=False)
    return matrix
