"""What every runner here shares: build each turn's segments from etkit.json alone, and print the replies as JSON."""

import argparse
import json
import os
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib  # noqa: F401 - before the kernels that register with it

# isort: split
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 - the llama:: kernels
from media import Segment, media_segments

_FORMAT_VERSION = 2

Generate = Callable[[list[Segment], int], list[str]]  # a turn's segments and a limit, to the text of each new token


Turn = list[tuple[str, str]]  # its parts in order: "text" and the text, or a file's kind and its path


class Bundle:
    def __init__(self, folder: Path, is_low: bool = False) -> None:
        self.folder, self._is_low = folder, is_low
        self.facts = json.loads((folder / "etkit.json").read_bytes())
        if self.facts["format_version"] < _FORMAT_VERSION:  # an app ships with its bundle, and can leave this out
            self.facts = _migrated(self.facts)
        self.tokenizer = self.facts["device"]["tokenizer"]
        if self.tokenizer["file"] is None:
            sys.exit(self.tokenizer["notes"][0])

    def medium(self, kind: str) -> dict[str, Any]:
        for medium in self.facts["media"]:
            if medium["modality"] == kind or (kind == "video" and medium.get("video")):
                return medium
        sys.exit("This bundle takes no video." if kind == "video" else f"This bundle has no {kind} encoder.")

    def segments(self, turn: Turn, is_first: bool, system: str | None, carried: str) -> list[Segment]:
        """One turn, which ends with a text. `carried` is the last token of a reply that was cut short."""
        has_system = bool(system and is_first)
        pieces = {kind: self._pieces(is_first, has_system, kind) for kind, _ in turn}
        first, last = turn[0][0], next((kind for kind, _ in reversed(turn) if kind != "text"), "text")
        parts: list[Segment] = [carried]
        if system and is_first:
            parts += [pieces[first]["before_system"], self._normalized(system)]
        parts.append(pieces[first]["before_text" if first == "text" else "before_media"])
        for index, (kind, value) in enumerate(turn):
            if index:
                parts.append(_between(turn[index - 1][0], kind, pieces))
            if kind == "text":
                parts.append(self._normalized(value))
            else:
                parts += media_segments(kind, value, self.folder, self.medium(kind), self._is_low)
        parts.append(pieces[last]["after_text"])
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

    def _pieces(self, is_first: bool, has_system: bool, kind: str) -> dict[str, str]:
        form = "first" if is_first else "later"
        extras = ["system"] * has_system
        if kind != "text":
            is_main = self.medium(kind) is self.facts["media"][0] and kind != "video"
            extras.append("media" if is_main else kind)
        if extras:
            form += "_with_" + "_and_".join(extras)
        turns = self.facts["device"]["prompt"]["turns"]
        if form not in turns:
            sys.exit(f"This model has no turn of the form {form}.")
        return {name: self._dated(piece) for name, piece in turns[form].items()}

    def _dated(self, piece: str) -> str:
        for marker, forms in self.facts["device"]["prompt"]["dates"].items():
            piece = piece.replace(marker, time.strftime(forms["strftime"]))
        return piece

    def _normalized(self, text: str) -> str:
        return unicodedata.normalize(self.tokenizer["normalize"], text) if self.tokenizer["normalize"] else text

    def _divided(self, text: str) -> Iterator[str]:
        """Segments of no more bytes than a call takes tokens, cut where they tokenize as the whole text does."""
        special = "|".join(map(re.escape, self.facts["device"]["prompt"]["special_tokens"]))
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


class _Turns(argparse.Action):
    """Parts gather until --say ends the turn."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if option == "--say":
            namespace.turns.append([*namespace.waiting, ("text", value)])
            namespace.waiting = []
        else:
            namespace.waiting.append((str(option).removeprefix("--"), value))


def main(description: str | None, start: Callable[[Bundle], tuple[Generate, Callable[[list[str]], str]]]) -> None:
    """`start` returns the function that generates, and the one that joins its tokens into text."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--system")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--detail", choices=["high", "low"], default="high", help="with low, a picture is one tile")
    parser.add_argument("--image", "--audio", "--video", action=_Turns, metavar="FILE", help="media for the next --say")
    parser.add_argument("--text", action=_Turns, help="a text among them")
    parser.add_argument("--say", action=_Turns, required=True, metavar="TEXT", help="a turn; repeat it for more")
    args = parser.parse_args(namespace=argparse.Namespace(turns=[], waiting=[]))
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the stock runners print as they go
    torch.set_num_threads(1)  # torch's threads would fight the runtime's
    bundle = Bundle(args.bundle, args.detail == "low")
    generate, join = start(bundle)
    stops, carried = set(bundle.facts["stop_tokens"].values()), ""
    for number, turn in enumerate(args.turns):
        try:
            segments = bundle.segments(turn, number == 0, args.system, carried)
        except (OSError, ValueError) as error:
            sys.exit(f"Can't read the turn's media: {error}")
        try:
            tokens = generate(segments, args.max_new_tokens)
        except RuntimeError as error:
            sys.exit(
                f"The turn doesn't fit the context of {bundle.facts['limits']['stock_context']} positions: {error}"
            )
        end = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
        carried = "" if end < len(tokens) else join(tokens[-1:])
        fed = [segment if isinstance(segment, str) else list(segment.shape) for segment in segments]
        text = generated = join(tokens[:end])
        for ending in bundle.facts["stop_texts"]:
            text = text.partition(ending)[0]
        reply = {"text": text, "stopped": end < len(tokens) or text != generated, "generated": generated}
        print(json.dumps(reply | {"segments": fed}), file=results, flush=True)
