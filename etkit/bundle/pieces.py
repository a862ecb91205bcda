"""The chat template as fixed pieces of text, since nothing on a device applies one.

They are cut out of real prompts that hold marker words, so they are right for templates written in code too.
"""

import re
from dataclasses import dataclass

from etkit.errors import UsageError
from etkit.inputs import dates, synthetic
from etkit.inputs.messages import Frames, Message
from etkit.inputs.prompts import Prompter
from etkit.spec.device import PromptPieces
from etkit.spec.media import Kind, Video, placeholder_ids

_SYSTEM, _EARLIER, REPLY, TEXT, _UNIT = "Systemword", "Earlierword", "Replyword", "Textword", "\0"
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

    @property
    def name(self) -> str:
        if self.kind is None:
            return self.start
        return f"{self.start}_and_{self.label}" if "_with_" in self.start else f"{self.start}_with_{self.label}"

    def messages(self, prompter: Prompter) -> list[Message]:
        before = {"first": [], "later": HISTORY, "first_with_system": [Message("system", _SYSTEM)]}[self.start]
        sources = [synthetic.sample(prompter.reader.medium(self.kind), self.kind, 0, 0.1)] if self.kind else []
        return [*before, Message("user", TEXT, prompter.reader.read(sources, "low") * 2, detail="low")]


@dataclass
class _Rendering:
    text: str  # with markers for the date
    example: str  # on one day
    ids: list[int]


def prompt_pieces(prompter: Prompter) -> tuple[PromptPieces, Examples]:
    """The pieces of each form of turn that the template allows, and prompts to try a tokenizer on."""
    starts = ["first", "later", "first_with_system"] if prompter.has_template else ["first", "later"]
    kinds = [kind for medium in prompter.media for kind in medium.kinds]
    labelled = [(None, ""), *((kind, kind if number else "media") for number, kind in enumerate(kinds))]
    forms = [_Form(start, *kind) for start in starts for kind in labelled]
    tried = [(form, _rendering(prompter, form)) for form in forms]
    renderings = [(form, rendering) for form, rendering in tried if rendering]
    cuts = {form.name: _cut(rendering.text, form) for form, rendering in renderings}
    turns = {name: cut for name, cut in cuts.items() if cut}
    texts = {form.name: rendering.text for form, rendering in renderings}
    pieces = PromptPieces(
        turns=turns,
        special_tokens=_special_tokens(prompter, {token for _, rendering in renderings for token in rendering.ids}),
        history_is_rewritten=_is_history_rewritten(texts.get("first", ""), texts.get("later", "")),
        dates=dates.markers(piece for turn in turns.values() for piece in turn.values()),
    )
    return pieces, [(rendering.example, rendering.ids) for form, rendering in renderings if form.kind is None]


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


def _rendering(prompter: Prompter, form: _Form) -> _Rendering | None:
    """None if the template has no such turn, or computes with the date, which no marker can stand for."""

    def rendered(clock: str) -> tuple[str, list[int]]:
        ids = prompter.chat(messages, clock=clock)["input_ids"][0].tolist()
        return _with_units_marked(prompter, ids, form.kind, messages[-1]), ids

    try:
        messages = form.messages(prompter)
        example, ids = rendered(dates.stopped_clock(dates.SAMPLE_DAYS[0]))
        if not prompter.tells_date:
            return _Rendering(example, example, ids)
        text, _ = rendered(dates.MARKING_CLOCK)
        is_right = all(dates.filled(text, day) == rendered(dates.stopped_clock(day))[0] for day in dates.SAMPLE_DAYS)
    except UsageError:
        return None
    return _Rendering(text, example, ids) if is_right else None


def _with_units_marked(prompter: Prompter, ids: list[int], kind: Kind | None, turn: Message) -> str:
    """What an app writes by the medium's own rules is left out."""
    text = prompter.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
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
    marks = {"before_system": _SYSTEM} if form.start == "first_with_system" else {}
    marks |= {"before_media": _UNIT, "between_media": _UNIT} if form.kind else {}
    text = text.partition(REPLY)[2] if form.start == "later" else text
    pieces = {}
    for name, mark in (marks | {"before_text": TEXT}).items():
        pieces[name], found, text = text.partition(mark)
        if not found:  # the template drops this part, or moves it
            return None
    return pieces | {"after_text": text}
