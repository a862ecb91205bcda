"""A reply in the terminal: its text and calls on stdout, its thinking and remarks on stderr."""

import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Any

from etkit.cli.output import note, say, write

if TYPE_CHECKING:
    from etkit.inputs.dialect import ToolCall
    from etkit.runtime.replies import Reply

CUT_SHORT = {
    "length": "The reply reached --max-new-tokens.",
    "context": "The reply was cut short: the context is full.",
    "interrupted": "Stopped.",
}


class Streams:
    """Of one reply."""

    def __init__(self) -> None:
        self._is_thinking = False

    def callbacks(self, as_json: bool) -> dict[str, Any]:
        return {} if as_json else {"on_text": self._text, "on_thinking": self._thinking}

    def _thinking(self, piece: str) -> None:
        write(piece if self._is_thinking else f"Thinking: {piece}", sys.stderr)
        self._is_thinking = True

    def _text(self, piece: str) -> None:
        if self._is_thinking:
            self._is_thinking = False
            note("\n")
        write(piece)


def describe_call(call: "ToolCall") -> str:
    return f"Call: {json.dumps(dataclasses.asdict(call), ensure_ascii=False)}"


def end_reply(reply: "Reply") -> None:
    """What follows the streamed text."""
    calls, malformed = getattr(reply, "tool_calls", []), getattr(reply, "malformed_calls", [])
    if getattr(reply, "thinking", None) and not reply.text:
        note("")
    if reply.text or not (calls or malformed):
        say()
    for call in calls:
        say(describe_call(call))
    for call in malformed:
        say(f"Malformed call, as {call.problem}: {call.text}")
    if turns := getattr(reply, "trimmed_turns", 0):
        note(f"The context was full, so the oldest {f'{turns} turns were' if turns > 1 else 'turn was'} dropped.")
    note_if_cut_short(reply)


def note_if_cut_short(reply: "Reply") -> None:
    if reply.finish_reason in CUT_SHORT:
        note(CUT_SHORT[reply.finish_reason])
