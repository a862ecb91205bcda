"""The part of a conversation that fits the context."""

import bisect
import functools
from collections.abc import Callable, Sequence

from etkit.errors import TooLong
from etkit.inputs.messages import Inputs, Message


class History:
    """A turn is a user's message and all that follows it, calls and results too. The last is never dropped."""

    def __init__(self, messages: Sequence[Message], render: Callable[[list[Message]], Inputs], context: int) -> None:
        self._all, self._render, self._context = list(messages), render, context
        self._starts = [index for index, message in enumerate(messages) if message.role == "user"] or [0]
        self._length = functools.cache(self._length_without)
        self._rendered: tuple[int, Inputs] | None = None  # the latest
        self.dropped = 0

    @property
    def messages(self) -> list[Message]:
        return self._without(self.dropped)

    @property
    def inputs(self) -> Inputs:
        return self._inputs_without(self.dropped)

    def make_room(self, positions: int) -> bool:
        """Drop turns if the prompt and so many more positions don't fit. Returns whether it dropped any.

        The cache then has to be computed again. So that this is rare, the kept turns take at most half of their room.
        """
        most = len(self._starts) - 1
        if self.dropped == most or self._length(self.dropped) + positions <= self._context:
            return False
        wanted = (self._length(most) + self._context - positions) // 2
        counts = range(self.dropped + 1, most)
        self.dropped += 1 + bisect.bisect_left(counts, True, key=lambda count: self._length(count) <= wanted)
        return True

    def _without(self, turns: int) -> list[Message]:
        return self._all[: self._starts[0]] + self._all[self._starts[turns] :]

    def _inputs_without(self, turns: int) -> Inputs:
        if self._rendered is None or self._rendered[0] != turns:
            self._rendered = turns, self._render(self._without(turns))
        return self._rendered[1]

    def _length_without(self, turns: int) -> int:
        try:
            return self._inputs_without(turns)["input_ids"].shape[1]
        except TooLong:
            return self._context + 1
