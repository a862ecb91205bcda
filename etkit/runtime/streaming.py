"""Text as its tokens arrive."""

from collections.abc import Callable
from typing import Any


def decode(tokenizer: Any, token_ids: list[int]) -> str:
    return tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TextStream:
    """Hands on whole characters only: a token may hold part of one, and its spacing may depend on the one before."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        self._tokenizer, self._on_text = tokenizer, on_text
        self._ids: list[int] = []  # the last piece's tokens, then those that wait
        self._sent = 0

    def add(self, token: int) -> None:
        self._ids.append(token)
        self._send(final=False)

    def close(self) -> None:
        self._send(final=True)

    def _send(self, final: bool) -> None:
        piece = decode(self._tokenizer, self._ids)[len(decode(self._tokenizer, self._ids[: self._sent])) :]
        if piece and (final or not piece.endswith("\N{REPLACEMENT CHARACTER}")):
            self._ids = self._ids[self._sent :]
            self._sent = len(self._ids)
            self._on_text(piece)
