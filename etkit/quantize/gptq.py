"""GPTQ: round a matrix one input at a time, and let the inputs still to come make up for each rounding error.

Nearly all the work is arranged as large products, which are several times as fast as LAPACK's routines.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from etkit.graph.products import product
from etkit.quantize.integers import Rows
from etkit.quantize.schemes import Quantized, Scheme, choose_scales, to_levels

_PANEL = 512  # inputs of one step in factoring and solving
_BLOCK = 32  # inputs that take over each other's errors one by one
_ROWS_AT_ONCE = 256  # of the scale search, to keep it in the processor's cache
_DAMPING = 0.2  # a few thousand samples say little of a wide layer's rarer directions


class Inputs:
    """What a layer's calibration inputs say about the cost of errors in its weights."""

    def __init__(self, channels: Rows) -> None:
        """`channels` has a row for each input, and a column for each token."""
        squares = channels.norms().square()
        damping = _DAMPING * squares.mean() + 1e-12
        self.importance = squares + damping
        self._rising = self.importance.argsort(stable=True)
        self._factor = _factor_of_gram(channels[self._rising], damping)

    def quantize(self, weight: Tensor, scheme: Scheme, wanted: Tensor | None = None) -> Quantized:
        """The inputs that matter most are rounded first.

        `wanted` is the sum of x y^T, for a y that the layer should add to its outputs as well as least squares can.
        """
        width = weight.shape[1]
        group = scheme.group or width
        blocks = weight.reshape(len(weight), -1, group).split(_ROWS_AT_ONCE)
        importance = self.importance.reshape(-1, group)
        scales = torch.cat([choose_scales(block, scheme, importance) for block in blocks])[..., 0]
        factor, diagonal = self._factor, self._factor.diagonal()
        errors = weight.T.index_select(0, self._rising)  # a row holds its weights until it is rounded
        targets = errors.clone()
        if wanted is not None:
            targets.addcdiv_(_solved(factor, wanted.index_select(0, self._rising)), diagonal[:, None])
        levels, steps = torch.empty_like(errors, dtype=torch.int8), scales.T.contiguous()
        groups = (self._rising // group).tolist()

        def shares(taking: slice, giving: slice) -> Tensor:
            """With the Gram matrix as L L^T, input j takes over the error of each input i > j by L[i, j] / L[j, j]."""
            return (factor[giving, taking] / diagonal[taking]).T

        for block, taking, giving in _blocks_from_the_end(width):
            own = shares(block, block)
            for place, j in reversed([*enumerate(range(block.start, block.stop))]):
                target = targets[j].addmv_(errors[j + 1 : block.stop].T, own[place, place + 1 :])
                levels[j] = rounded = to_levels(target, steps[groups[j]], scheme.bits)
                errors[j].addcmul_(rounded, steps[groups[j]], value=-1)
            targets[taking] += product(shares(taking, giving), errors[giving].T)
        return Quantized.pack(scheme, levels.index_select(0, self._rising.argsort()).T, scales)


def _blocks_from_the_end(width: int) -> Iterator[tuple[slice, slice, slice]]:
    """Each block of inputs to round; and the inputs that then take over errors, and those that give theirs.

    Every second block hands on two blocks' errors, every fourth four blocks', and so on. Each error so gets to each
    earlier input once, and mostly in a large product.
    """
    for count, stop in enumerate(range(width, 0, -_BLOCK), 1):
        start, reach = max(stop - _BLOCK, 0), _BLOCK * (count & -count)
        yield slice(start, stop), slice(max(start - reach, 0), start), slice(start, start + reach)


def _panels(width: int) -> list[tuple[int, int]]:
    return [(start, start + _PANEL) for start in range(0, width, _PANEL)]


def _inverse(lower: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower)), upper=False)


def _factor_of_gram(channels: Rows, damping: Tensor) -> Tensor:
    """The Cholesky factor of `channels @ channels.T` with `damping` on its diagonal. Only the lower half is made."""
    width = len(channels.levels)
    factor = torch.zeros(width, width)
    for start, stop in _panels(width):
        panel = channels[start:].times(channels[start:stop])
        panel.diagonal().add_(damping)
        panel -= product(factor[start:, :start], factor[start:stop, :start])
        corner = factor[start:stop, start:stop] = torch.linalg.cholesky(panel[:_PANEL])
        factor[stop:, start:stop] = product(panel[_PANEL:], _inverse(corner))
    return factor


def _solved(lower: Tensor, right: Tensor) -> Tensor:
    """The x for which `lower @ x` is `right`, in the memory of `right`."""
    for start, stop in _panels(len(lower)):
        rest = right[start:stop] - product(lower[start:stop, :start], right[:start].T)
        right[start:stop] = product(_inverse(lower[start:stop, start:stop]), rest.T)
    return right
