"""The chat template as fixed pieces of text, since nothing on a device applies one.

They are cut out of real prompts that hold marker words, so they are right for templates written in code too.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from etkit.bundle import calling
from etkit.errors import UsageError
from etkit.inputs import dates, synthetic
from etkit.inputs.messages import Frames, Inputs, Message
from etkit.inputs.prompts import Prompter
from etkit.spec.device import Listing, PromptPieces, Turns
from etkit.spec.media import Kind, Video, placeholder_ids

SYSTEM, _EARLIER, REPLY, TEXT = "Systemword", "Earlierword", "Replyword", "Textword"
_UNIT, _TOOLS = "\0", "\1"
HISTORY = [Message("user", _EARLIER), Message("assistant", REPLY)]
NO_PIECES = (
    "The chat template has no fixed pieces, as it computes with the date or changes the user's text. "
    "An app has to render chat_template.jinja itself."
)
_VIDEO_MARKERS = {"count": "[a-z -]+", "duration": r"\d+:\d\d:\d\d", "clock": r"\d\d:\d\d", "seconds": r"\d+\.\d"}
Examples = list[tuple[str, list[int]]]  # text, and the ids that transformers has for it


@dataclass(frozen=True)
class _Form:
    """A form of turn: what comes before it, and the kind of which it has two attachments."""

    start: str  # "first", "later" or "first_with_system"
    kind: Kind | None = None
    label: str = ""  # "media" for the bundle's first kind, and else the kind
    has_tools: bool = False

    @property
    def name(self) -> str:
        start, _, system = self.start.partition("_with_")
        extras = "_and_".join(filter(None, [system, "tools" * self.has_tools, self.label]))
        return f"{start}_with_{extras}" if extras else start

    def messages(self, prompter: Prompter) -> list[Message]:
        before = {"first": [], "later": HISTORY, "first_with_system": [Message("system", SYSTEM)]}[self.start]
        sources = [synthetic.sample(prompter.reader.medium(self.kind), self.kind, 0, 0.1)] if self.kind else []
        return [*before, Message("user", TEXT, prompter.reader.read(sources, "low") * 2, detail="low")]


@dataclass
class _Rendering:
    text: str  # with markers for the date
    example: str  # on one day
    ids: list[int]


class Cutter:
    """Renders each form of turn that the template allows. With a `listing`, only the forms with tools."""

    def __init__(self, prompter: Prompter, thinking: bool | None = None, listing: Listing | None = None) -> None:
        self._prompter, self._thinking, self._listing = prompter, thinking, listing
        starts = ["first", *["later"] * (not listing), *["first_with_system"] * prompter.has_template]
        kinds = [kind for medium in prompter.media for kind in medium.kinds]
        labelled = [(None, ""), *((kind, kind if number else "media") for number, kind in enumerate(kinds))]
        forms = [_Form(start, *kind, has_tools=bool(listing)) for start in starts for kind in labelled]
        self.renderings = {form: rendering for form in forms if (rendering := self._rendering(form))}

    def text(self, start: str) -> str:
        rendering = self.renderings.get(_Form(start))
        return rendering.text if rendering else ""

    def turns(self) -> Turns:
        cuts = {form.name: _cut(rendering.text, form) for form, rendering in self.renderings.items()}
        turns = {name: cut for name, cut in cuts.items() if cut}
        latest = turns.get("later", {}).get("after_text", "")
        earlier = self.text("later").partition(_EARLIER)[2].partition(REPLY)[0]
        if latest.startswith(earlier) and latest.removeprefix(earlier).strip():
            turns["reply"] = {"latest_only": latest.removeprefix(earlier)}
        return turns

    def _rendering(self, form: _Form) -> _Rendering | None:
        """None if the template has no such turn, or computes with the date, which no marker can stand for."""
        prompter, listing = self._prompter, self._listing

        def rendered(clock: str) -> tuple[str, list[int]]:
            tools = listing and calling.SAMPLE_TOOLS
            inputs = prompter.chat(messages, tools=tools, thinking=self._thinking, clock=clock)
            text = _with_units_marked(prompter, inputs, form.kind, messages[-1])
            if listing:
                text = text.replace(calling.listed(calling.SAMPLE_TOOLS, listing), _TOOLS)
            return text, inputs["input_ids"][0].tolist()

        try:
            messages = form.messages(prompter)
            example, ids = rendered(dates.SAMPLE_CLOCK)
            if not prompter.tells_date:
                return _Rendering(example, example, ids)
            text, _ = rendered(dates.MARKING_CLOCK)
            days = dates.SAMPLE_DAYS
            is_right = all(dates.filled(text, day) == rendered(dates.stopped_clock(day))[0] for day in days)
        except UsageError:
            return None
        return _Rendering(text, example, ids) if is_right else None


def prompt_pieces(prompter: Prompter, add: Callable[[PromptPieces], None]) -> tuple[PromptPieces, Examples]:
    """The pieces, with those that `add` puts beside the plain ones; and prompts to try a tokenizer on."""
    cutter = Cutter(prompter)
    pieces = PromptPieces(
        turns=cutter.turns(),
        special_tokens=[],
        history_is_rewritten=_is_history_rewritten(cutter.text("first"), cutter.text("later")),
        dates={},
    )
    add(pieces)
    thinking = pieces.get("thinking")
    tables = [pieces["turns"], *([thinking.get("on", {}), thinking.get("off", {})] if thinking else [])]
    texts = {piece for turns in tables for turn in turns.values() for piece in turn.values()}
    used = {token for rendering in cutter.renderings.values() for token in rendering.ids}
    if "tools" in pieces or thinking:
        used.update(token for text in texts for token in prompter.tokenizer.encode(text, add_special_tokens=False))
    pieces["special_tokens"], pieces["dates"] = _special_tokens(prompter, used), dates.markers(sorted(texts))
    return pieces, [(own.example, own.ids) for form, own in cutter.renderings.items() if form.kind is None]


def _is_history_rewritten(first: str, later: str) -> bool:
    """Some templates write earlier turns differently from the latest: they drop its reasoning, say."""
    earlier = later.partition(REPLY)[0].replace(_EARLIER, TEXT)
    return earlier.rstrip(" ") != first.rstrip(" ")


def _special_tokens(prompter: Prompter, used: set[int]) -> list[str]:
    tokenizer, placeholders = prompter.tokenizer, placeholder_ids(prompter.media)
    special = [
        token for token in sorted(used - placeholders) if not tokenizer.decode([token], skip_special_tokens=True)
    ]
    return [name for name in tokenizer.convert_ids_to_tokens(special) if name.strip("▁")]


def _with_units_marked(prompter: Prompter, inputs: Inputs, kind: Kind | None, turn: Message) -> str:
    """What an app writes by the medium's own rules is left out."""
    text, ids = prompter.spelt(inputs), inputs["input_ids"][0].tolist()
    if kind is None:
        return text
    medium, attachment = prompter.reader.medium(kind), turn.media[0]
    if isinstance(attachment, Frames) and medium.video:
        placeholder = prompter.tokenizer.convert_ids_to_tokens(medium.video.placeholder_id)
        return re.sub(_video_pattern(medium.video, placeholder, len(attachment.pixels)), _UNIT, text)
    placeholder = re.escape(prompter.tokenizer.convert_ids_to_tokens(medium.placeholder_id))
    text = re.sub(f"(?:{placeholder}){{{ids.count(medium.placeholder_id) // 2}}}", _UNIT, text)
    return text.replace(medium.before_one_unit + _UNIT, _UNIT)


def _video_pattern(video: Video, placeholder: str, frames: int) -> str:
    """If a prompt doesn't match it, the bundle's rule is not the processor's, and apps get no form for videos."""

    def pattern(piece: str) -> str:
        return re.sub(r"\\{(\w+)\\}", lambda marker: _VIDEO_MARKERS[marker[1]], re.escape(piece))

    text, units = video.text, -(-frames // video.frames_per_unit)
    unit = f"{pattern(text['before_unit'])}(?:{re.escape(placeholder)})+{pattern(text['after_unit'])}"
    return pattern(text["before"]) + pattern(text["between_units"]).join([unit] * units) + pattern(text["after"])


def _cut(text: str, form: _Form) -> dict[str, str] | None:
    marks = {"before_system": SYSTEM} if form.start == "first_with_system" else {}
    marks |= {"before_tools": _TOOLS} if form.has_tools else {}
    marks = dict(sorted(marks.items(), key=lambda mark: text.find(mark[1])))
    marks |= {"before_media": _UNIT, "between_media": _UNIT} if form.kind else {}
    text = text.partition(REPLY)[2] if form.start == "later" else text
    pieces = {}
    for name, mark in (marks | {"before_text": TEXT}).items():
        pieces[name], found, text = text.partition(mark)
        if not found:  # the template drops this part, or moves it
            return None
    return pieces | {"after_text": text}
