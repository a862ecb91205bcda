"""A reply as it arrives, told apart into its thinking, its text and its calls, by transformers' parser."""

import re
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from etkit.inputs.dialect import CALLS, THINKING, Dialect, Region, ToolCall, parsed_calls
from etkit.inputs.messages import as_list
from etkit.inputs.tools import Tool, function_of
from etkit.runtime.replies import MalformedCall, OnText


@dataclass
class WrittenCall:
    """One region of calls."""

    text: str  # with its markers
    calls: list[ToolCall]
    problem: str | None = None


class _Words:
    """The text of one kind of region. White space at a region's edge only sets it off, and is dropped."""

    def __init__(self, on_text: OnText) -> None:
        self.text, self._held, self._on_text = "", "", on_text
        self._is_after_region = False

    def add(self, piece: str) -> None:
        piece = self._held + piece
        if self._is_after_region and not self.text:
            piece = piece.lstrip()
        words = piece.rstrip()
        self._held = piece[len(words) :]
        self._send(words)

    def interrupt(self) -> None:
        self._is_after_region = True

    def close(self) -> None:
        if not self._is_after_region:
            self._send(self._held)

    def _send(self, piece: str) -> None:
        self.text += piece
        if piece and self._on_text:
            self._on_text(piece)


class ReplyReader:
    """`regions` is from `regions_of`. `before` is the end of the prompt, which may open the thinking."""

    def __init__(self, regions: dict[str, Any] | None, before: str, on_text: OnText, on_thinking: OnText) -> None:
        self._text, self._thinking = _Words(on_text), _Words(on_thinking)
        self._thinking.interrupt()
        self._calls: list[list[str]] = []  # each one's opening, body and closing
        self._parser = None
        if regions:
            template = load_response_template(regions)
            self._parser = ResponseParser(template, prefix=before if template.start_anchor_re.search(before) else "")
            self._handle([event for event in self._parser.initial_events if event["type"] == "region_open"])

    @property
    def text(self) -> str:
        return self._text.text

    @property
    def thinking(self) -> str | None:
        return self._thinking.text or None

    def add(self, piece: str) -> None:
        if self._parser:
            self._handle(self._parser.feed(piece))
        else:
            self._text.add(piece)

    def close(self) -> None:
        if self._parser:
            self._handle(self._parser.finalize()[1])
        self._text.close()

    def read(self, text: str) -> "ReplyReader":
        """A whole reply at once."""
        self.add(text)
        self.close()
        return self

    def calls(self, dialect: Dialect, tools: list[Tool], is_whole: bool) -> list[WrittenCall]:
        """`is_whole` says that the model ended the reply by itself."""
        written = []
        for opening, body, closing in self._calls:
            text = opening + body + closing
            try:
                if not (closing or is_whole):
                    raise ValueError("the reply was cut short inside it")
                calls = parsed_calls(text, dialect.call_region, tools)
                written.append(WrittenCall(text.strip(), [_checked(call, tools) for call in calls]))
            except ValueError as error:
                written.append(WrittenCall(text.strip(), [], str(error)))
        return written

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["field"] in (THINKING, CALLS):
                self._text.interrupt()
            if event["field"] == CALLS:
                self._calls += [event["value"]] if event["type"] == "region_close" else []
            elif event["type"] == "region_chunk":
                (self._thinking if event["field"] == THINKING else self._text).add(event["text"])


def malformed(written: list[WrittenCall]) -> list[MalformedCall]:
    return [MalformedCall(region.text, region.problem) for region in written if region.problem]


def _checked(call: ToolCall, tools: list[Tool]) -> ToolCall:
    functions = {function["name"]: function for function in map(function_of, tools)}
    if call.name not in functions:
        raise ValueError(f"there is no tool '{call.name}'")
    for name in (functions[call.name].get("parameters") or {}).get("required", ()):
        if name not in call.arguments:
            raise ValueError(f"it lacks the argument '{name}'")
    return call


def regions_of(dialect: Dialect, has_tools: bool, is_verbatim: bool) -> dict[str, Any] | None:
    """A response template that only finds the regions, and so never fails. None if a reply is all text.

    With `is_verbatim` no marker counts once the text has begun.
    """
    fields: dict[str, Region] = {}
    if not is_verbatim:
        fields = {name: _as_text(region) for name, region in dialect.other_regions.items()}
    if has_tools and not is_verbatim:
        fields[CALLS] = _with_markers(dialect.call_region)
    anchors = [_pattern(dialect.response_template, "start_anchor")]
    if thinking := dialect.thinking_region:
        fields[THINKING], opening = _as_text(thinking), _pattern(thinking, "open")
        anchors.append(rf"(?=(?:{opening})\s*\Z)")
        if is_verbatim or dialect.thinking_markers:  # a model thinks first, and may later speak of its marker
            fields[THINKING]["open_pattern"] = rf"\A\s*(?:{opening})"
    if not fields:
        return None
    if all("open_pattern" in region for region in fields.values()):
        fields["content"] = {}
    return {"start_anchor_pattern": "|".join(filter(None, anchors)) or r"\0", "fields": fields}


def _pattern(region: Region, key: str) -> str:
    """A marker as a pattern without named groups, however the region gives it."""
    given = region.get(f"{key}_pattern") or "|".join(map(re.escape, as_list(region.get(key))))
    return re.sub(r"\(\?P<\w+>", "(?:", given)


def _as_text(region: Region) -> Region:
    return {f"{key}_pattern": pattern for key in ("open", "close") if (pattern := _pattern(region, key))}


def _with_markers(region: Region) -> Region:
    found = {"open_pattern": f"(?P<opening>{_pattern(region, 'open')})(?P<closing>)"}
    if closing := _pattern(region, "close"):
        found["close_pattern"] = f"(?P<closing>{closing})"
    return found | {"content_args": {"strip": False}, "transform": ["{opening}", "{content}", "{closing}"]}
