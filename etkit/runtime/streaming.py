"""Text as its tokens arrive."""

from collections.abc import Callable, Collection
from typing import Any


class TextStream:
    """Hands on whole characters only: a token may hold part of one, and its spacing may depend on the one before.

    Special tokens are text like any other, since they mark tool calls and thinking. Only `hidden` ones are left out.
    """

    def __init__(self, tokenizer: Any, hidden: Collection[int | None], on_text: Callable[[str], None]) -> None:
        self._tokenizer, self._hidden, self._on_text = tokenizer, hidden, on_text
        self._ids: list[int] = []  # the last piece's tokens, then those that wait
        self._sent = 0

    def decode(self, token_ids: list[int]) -> str:
        shown = [token for token in token_ids if token not in self._hidden]
        return self._tokenizer.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def add(self, token: int) -> None:
        self._ids.append(token)
        self._send(final=False)

    def close(self) -> None:
        self._send(final=True)

    def _send(self, final: bool) -> None:
        piece = self.decode(self._ids)[len(self.decode(self._ids[: self._sent])) :]
        if piece and (final or not piece.endswith("\N{REPLACEMENT CHARACTER}")):
            self._ids = self._ids[self._sent :]
            self._sent = len(self._ids)
            self._on_text(piece)
