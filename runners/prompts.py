"""A bundle's prompts, from the pieces in etkit.json alone."""

import json
import re
import sys
import time
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from media import Segment, media_segments

_FORMAT_VERSION = 2

Turn = list[tuple[str, str]]  # its parts in order: "text" and the text, or a file's kind and its path


@dataclass
class Settings:
    """What holds for a whole conversation."""

    system: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    thinking: bool | None = None
    is_low: bool = False  # a picture is one tile


class Bundle:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.settings = folder, settings
        if not (folder / "etkit.json").is_file():
            sys.exit(f"{folder} has no etkit.json.\nGive the folder that `etkit export` wrote.")
        self.facts = json.loads((folder / "etkit.json").read_bytes())
        if self.facts["format_version"] < _FORMAT_VERSION:  # an app ships with its bundle, and can leave this out
            self.facts = _migrated(self.facts)
        self.tokenizer = self.facts["device"]["tokenizer"]
        if self.tokenizer["file"] is None:
            sys.exit(self.tokenizer["notes"][0])
        self.prompt = self.facts["device"]["prompt"]
        if settings.tools and "tools" not in self.prompt:
            sys.exit("This bundle has no pieces for tools.")
        self._turns = self.prompt["turns"]
        if settings.thinking is not None:
            thinking, choice = self.prompt.get("thinking", {}), "on" if settings.thinking else "off"
            if choice not in thinking and settings.thinking != bool(thinking.get("markers")):
                sys.exit(f"This bundle has no pieces for thinking {choice}.")
            self._turns = self._turns | thinking.get(choice, {})

    def medium(self, kind: str) -> dict[str, Any]:
        for medium in self.facts["media"]:
            if medium["modality"] == kind or (kind == "video" and medium.get("video")):
                return medium
        sys.exit("This bundle takes no video." if kind == "video" else f"This bundle has no {kind} encoder.")

    def turn_parts(self, turn: Turn, is_first: bool) -> list[Segment]:
        """One turn, which ends with a text."""
        pieces = {kind: self._pieces(self._form(is_first, kind)) for kind, _ in turn}
        first, last = turn[0][0], next((kind for kind, _ in reversed(turn) if kind != "text"), "text")
        parts: list[Segment] = [self._preamble(pieces[first])]
        parts.append(pieces[first]["before_text" if first == "text" else "before_media"])
        for index, (kind, value) in enumerate(turn):
            if index:
                parts.append(_between(turn[index - 1][0], kind, pieces))
            if kind == "text":
                parts.append(self._normalized(value))
            else:
                parts += media_segments(kind, value, self.folder, self.medium(kind), self.settings.is_low)
        return [*parts, pieces[last]["after_text"]]

    def result_parts(self, results: list[str]) -> list[Segment]:
        pieces = self._pieces("results")
        if self.prompt["tools"]["escapes_results"]:
            results = [json.dumps(text, ensure_ascii=False)[1:-1] for text in results]
        texts = self._normalized(pieces["between_results"].join(results))
        return [pieces["before_results"] + texts + pieces["after_results"]]

    @property
    def latest_only(self) -> str:
        """The end of a prompt, which the prompts of earlier replies lack."""
        return self._turns.get("reply", {}).get("latest_only", "")

    def segments(self, parts: list[Segment]) -> list[Segment]:
        """As the runner takes them."""
        joined: list[Segment] = []
        for part in parts:
            if isinstance(part, str) and joined and isinstance(joined[-1], str):
                joined[-1] += part
            else:
                joined.append(part)
        if not self.facts["media"]:  # the text runner divides a prompt by itself
            return joined
        segments: list[Segment] = []
        for part in joined:
            segments += self._divided(part) if isinstance(part, str) else [part]
        return segments

    def _form(self, is_first: bool, kind: str) -> str:
        extras = [name for name in ("system", "tools") if is_first and getattr(self.settings, name)]
        if kind != "text":
            is_main = self.medium(kind) is self.facts["media"][0] and kind != "video"
            extras.append("media" if is_main else kind)
        start = "first" if is_first else "later"
        return f"{start}_with_{'_and_'.join(extras)}" if extras else start

    def _pieces(self, form: str) -> dict[str, str]:
        if not self._turns.get(form):
            sys.exit(f"This model has no turn of the form {form}.")
        return {name: self._dated(piece) for name, piece in self._turns[form].items()}

    def _preamble(self, pieces: dict[str, str]) -> str:
        """The system message and the tools, where the form has them."""
        system = pieces["before_system"] + (self.settings.system or "") if "before_system" in pieces else ""
        if "before_tools" not in pieces:
            return self._normalized(system)
        listing = self.prompt["tools"]["listing"]
        tools = pieces["before_tools"] + _listed(self.settings.tools, listing)
        return self._normalized(tools + system if listing["before_system"] else system + tools)

    def _dated(self, piece: str) -> str:
        for marker, forms in self.prompt["dates"].items():
            piece = piece.replace(marker, time.strftime(forms["strftime"]))
        return piece

    def _normalized(self, text: str) -> str:
        return unicodedata.normalize(self.tokenizer["normalize"], text) if self.tokenizer["normalize"] else text

    def _divided(self, text: str) -> Iterator[str]:
        """Segments of no more bytes than a call takes tokens, cut where they tokenize as the whole text does."""
        special = "|".join(map(re.escape, self.prompt["special_tokens"]))
        edges = [edge for match in re.finditer(rf"{special}|(?<=\S)(?= )", text) for edge in match.span()]
        start = 0
        while start < len(text):
            limit = self.facts["limits"]["max_input_length"]
            stop = start + len(text[start : start + limit].encode()[:limit].decode(errors="ignore"))
            if token := re.match(special, text[start:]):  # however long, it is one token
                stop = max(stop, start + token.end())
            stop = max((edge for edge in [*edges, len(text)] if start < edge <= stop), default=stop)
            yield text[start:stop]
            start = stop


def _listed(tools: list[dict[str, Any]], listing: dict[str, Any]) -> str:
    values: list[Any] = [tools] if listing["between"] is None else tools
    if listing["notation"] == "python":
        return (listing["between"] or "").join(map(repr, values))
    return (listing["between"] or "").join(json.dumps(v, indent=listing["indent"], ensure_ascii=False) for v in values)


def _between(before: str, after: str, pieces: dict[str, dict[str, str]]) -> str:
    """The text between two parts of these kinds: what closes the one, and what opens the other."""
    if before == after != "text":
        return pieces[before]["between_media"]
    closing = "" if before == "text" else pieces[before]["before_text"]
    if after == "text":
        return closing
    start, plain = pieces[after]["before_media"], pieces["text"]["before_text"]
    shared = max(length for length in range(len(plain) + 1) if start.startswith(plain[:length]))
    return closing + start[shared:]


def _migrated(facts: dict[str, Any]) -> dict[str, Any]:
    try:
        from migration import migrated
    except ModuleNotFoundError:
        sys.exit("This bundle has an earlier format, and migration.py is not here.\nCopy runners/ with `cp -rL`.")
    return migrated(facts)
