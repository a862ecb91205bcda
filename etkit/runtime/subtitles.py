"""Timed segments as SubRip or WebVTT."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal

from etkit.runtime.replies import Segment

_LINE, _LINES = 42, 2  # characters in a line, and lines in a cue


def subtitles(segments: Sequence[Segment], form: Literal["srt", "vtt"]) -> str:
    cues = ["WEBVTT\n"] if form == "vtt" else []
    for number, segment in enumerate((part for whole in segments for part in _cues(whole)), 1):
        times = " --> ".join(_time(seconds, "." if form == "vtt" else ",") for seconds in (segment.start, segment.end))
        text = segment.text
        # SubRip has no escapes: a word joiner keeps words from being read as a tag or a cue's times.
        inert = text.replace("<", "<\N{WORD JOINER}").replace("-->", "--\N{WORD JOINER}>")
        cues.append(
            f"{times}\n{html.escape(text, quote=False)}\n" if form == "vtt" else f"{number}\n{times}\n{inert}\n"
        )
    return "\n".join(cues)


def _cues(segment: Segment) -> Iterator[Segment]:
    """A long segment's time is shared out by its characters."""
    lines = textwrap.wrap(" ".join(segment.text.split()), _LINE, break_long_words=False, break_on_hyphens=False)
    start, pace = segment.start, (segment.end - segment.start) / max(sum(map(len, lines)), 1)
    for first in range(0, len(lines), _LINES):
        own = lines[first : first + _LINES]
        end = start + pace * sum(map(len, own))
        yield Segment(start, end, "\n".join(own))
        start = end


def _time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
