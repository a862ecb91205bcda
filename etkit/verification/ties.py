"""Near ties in a router, which two right computations may settle differently.

One other expert moves the logits far past the float tolerance. So a result that misses it is compared again, with
the original made to settle its nearest ties the other way. It still has to agree with that as floats do.
"""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from etkit.verification.metrics import Errors, Tolerance

_NEAR = 1e-3  # of the scores' spread
_MOST_TRIES = 12
_Tie = tuple[int, int]  # the number of a choice within a pass, and its row


class _Choices(TorchFunctionMode):
    """Notes each near tie between the last chosen score and the next, and takes the next in those of `turned`."""

    def __init__(self, turned: Collection[_Tie] = ()) -> None:
        super().__init__()
        self.gaps: dict[_Tie, float] = {}
        self._turned, self._number = turned, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or result.indices.shape[-1] == args[0].shape[-1]:
            return result
        self._number += 1
        scores, count = args[0].flatten(0, -2), result.indices.shape[-1]
        best, places = scores.topk(count + 1)
        gaps = (best[:, -2] - best[:, -1]) / scores.nan_to_num(0, 0, 0).std(1)
        self.gaps |= {(self._number, row): float(gaps[row]) for row in (gaps < _NEAR).nonzero()[:, 0].tolist()}
        chosen = result.indices.flatten(0, -2).clone()
        for row in (row for number, row in self._turned if number == self._number):
            chosen[row] = places[row, [*range(count - 1), count]]
        chosen = chosen.reshape(result.indices.shape)
        return type(result)((args[0].gather(-1, chosen), chosen))


def settled_alike(found: Tensor, expected: Tensor, original: Callable[[], Tensor], tolerance: Tolerance) -> Tensor:
    """`expected`; or, if `found` misses it, the nearest that `original` gives when it settles near ties otherwise."""

    def distance(logits: Tensor) -> float:
        return float((found - logits[: len(found)]).norm())  # in which the effects of several ties hardly mix

    def agrees(logits: Tensor) -> bool:
        return max(Errors.between(found, logits[: len(found)]).logit_error) <= tolerance.logit_error

    if agrees(expected):
        return expected
    with _Choices() as choices:
        original()
    gaps, turned = choices.gaps, set[_Tie]()
    tries, in_vain = Counter[_Tie](), set[_Tie]()
    while tries.total() < _MOST_TRIES and (left := gaps.keys() - turned - in_vain) and not agrees(expected):
        tie = min(left, key=lambda tie: (tries[tie], gaps[tie]))
        tries[tie] += 1
        with _Choices(turned | {tie}) as choices:
            other = original()
        if distance(other) < distance(expected):
            expected, gaps, turned = other, choices.gaps, turned | {tie}
            in_vain.clear()  # a tie's effect depends on how the others are settled
        else:
            in_vain.add(tie)
    return expected
