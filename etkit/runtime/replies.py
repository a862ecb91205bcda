"""What a bundle says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

from etkit.inputs.dialect import ToolCall
from etkit.runtime.generation import FinishReason

OnText = Callable[[str], None] | None


class Timings(TypedDict):
    first_token_seconds: float
    decode_tokens_per_second: float
    total_seconds: float


@dataclass
class Reply:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    timings: Timings


@dataclass
class MalformedCall:
    text: str  # as the model wrote it
    problem: str


@dataclass
class ChatReply(Reply):
    """Its `text` is without the thinking and the calls."""

    thinking: str | None
    tool_calls: list[ToolCall]
    malformed_calls: list[MalformedCall]
    trimmed_turns: int  # the oldest ones, dropped to make room for this reply


@dataclass
class Segment:
    start: float  # seconds into the recording
    end: float
    text: str


@dataclass
class Transcript(Reply):
    segments: list[Segment]
    language: str | None  # the one that was spoken; None if nothing was
