"""Timed segments as SubRip or WebVTT."""

import html
import textwrap
from collections.abc import Sequence
from typing import Literal

from etkit.runtime.replies import Segment

_LINE = 42  # characters


def subtitles(segments: Sequence[Segment], form: Literal["srt", "vtt"]) -> str:
    cues = ["WEBVTT\n"] if form == "vtt" else []
    for number, segment in enumerate(segments, 1):
        times = " --> ".join(_time(seconds, "." if form == "vtt" else ",") for seconds in (segment.start, segment.end))
        text = textwrap.fill(" ".join(segment.text.split()), _LINE, break_long_words=False, break_on_hyphens=False)
        # SubRip has no escapes: a word joiner keeps words from being read as a tag or a cue's times.
        inert = text.replace("<", "<\N{WORD JOINER}").replace("-->", "--\N{WORD JOINER}>")
        cues.append(
            f"{times}\n{html.escape(text, quote=False)}\n" if form == "vtt" else f"{number}\n{times}\n{inert}\n"
        )
    return "\n".join(cues)


def _time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
