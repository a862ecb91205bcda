"""Give each tensor a place in an arena, sharing bytes between tensors that are never alive together."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")

_ALIGNMENT = 64
_STRETCH = 256  # steps: a mixture of experts has too many tensors to compare each with all


@dataclass
class Lifetime:
    size: int
    first: int  # the first and the last step that touch it
    last: int


def place(tensors: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each tensor's offset, and the arena's size. The largest go first, each into the lowest gap that it fits."""
    offsets: dict[Key, int] = {}
    placed: dict[int, list[tuple[int, int, Lifetime]]] = collections.defaultdict(list)  # by stretch of steps
    total = 0
    for key, life in sorted(tensors.items(), key=lambda item: -item[1].size):
        size, offset = life.size + -life.size % _ALIGNMENT, 0
        stretches = range(life.first // _STRETCH, life.last // _STRETCH + 1)
        near = (entry for stretch in stretches for entry in placed[stretch])
        taken = {(start, end) for start, end, other in near if other.first <= life.last and life.first <= other.last}
        for start, end in sorted(taken):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[key], total = offset, max(total, offset + size)
        for stretch in stretches:
            placed[stretch].append((offset, offset + size, life))
    # XNNPACK reads a little past a tensor's end.
    return offsets, total + 2 * _ALIGNMENT
