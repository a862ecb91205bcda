"""Text as its tokens arrive."""

from collections.abc import Callable, Collection, Sequence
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


class UpToAStop:
    """Hands on text up to the first of `stops`, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str], on_text: Callable[[str], None]) -> None:
        self._stops, self._on_text, self._held = stops, on_text, ""
        self.has_stopped = False

    def cut(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._stops if stop in text), default=None)]

    def add(self, piece: str) -> None:
        if self.has_stopped:
            return
        text = self.cut(self._held + piece)
        self.has_stopped = text != self._held + piece
        starts = [at for at in range(len(text)) for stop in self._stops if stop.startswith(text[at:])]
        sure = min(starts) if starts and not self.has_stopped else len(text)
        self._held = text[sure:]
        if sure:
            self._on_text(text[:sure])

    def close(self) -> None:
        if self._held:
            self._on_text(self._held)
