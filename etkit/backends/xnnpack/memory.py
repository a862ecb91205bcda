"""Give each tensor a place in an arena, sharing bytes between tensors that are never alive together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")

_ALIGNMENT = 64


@dataclass
class Lifetime:
    size: int
    first: int  # the first and the last step that touch it
    last: int


def place(tensors: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each tensor's offset, and the arena's size. The largest go first, each into the lowest gap that it fits."""
    offsets: dict[Key, int] = {}
    placed: list[tuple[int, int, Lifetime]] = []
    for key, life in sorted(tensors.items(), key=lambda item: -item[1].size):
        size, offset = life.size + -life.size % _ALIGNMENT, 0
        taken = [(start, end) for start, end, other in placed if other.first <= life.last and life.first <= other.last]
        for start, end in sorted(taken):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[key] = offset
        placed.append((offset, offset + size, life))
    # XNNPACK reads a little past a tensor's end.
    return offsets, max((end for _, end, _ in placed), default=0) + 2 * _ALIGNMENT
