"""The chat template as fixed pieces of text, since nothing on a device applies one.

They are cut out of real prompts that hold marker words, so they are right for templates written in code too.
"""

import re
from typing import Any

from etkit import dates, synthetic
from etkit.errors import UsageError
from etkit.runtime.prompts import Message, Prompter, as_list

_SYSTEM, _EARLIER, _REPLY, _TEXT, _UNIT = "Systemword", "Earlierword", "Replyword", "Textword", "\0"
NO_PIECES = (
    "The chat template has no fixed pieces, as it computes with the date or changes the user's text. "
    "An app has to render chat_template.jinja itself."
)
Examples = list[tuple[str, list[int]]]  # text, and the ids that transformers has for it


def prompt_pieces(prompter: Prompter) -> tuple[dict[str, Any], Examples]:
    """The pieces of each form of turn that the template allows, and prompts to try a tokenizer on."""
    history = [Message("user", _EARLIER), Message("assistant", _REPLY)]
    starts = {"first": [], "later": history} | (
        {"first_with_system": [Message("system", _SYSTEM)]} if prompter.has_template else {}
    )
    endings: dict[str, list[Any]] = {"": []}
    if media := prompter.media:
        unit = synthetic.sample(media, 0, 0.1)
        files = prompter.read(**{"audio" if media.audio else "images": [unit]})
        endings["_with_media"] = files * 2
    forms, texts, examples = {}, {}, []
    used: set[int] = set()
    for start, before in starts.items():
        for ending, files in endings.items():
            messages = [*before, Message("user", _TEXT, files)]
            try:
                example, ids = _rendered(prompter, messages, dates.stopped_clock(dates.SAMPLE_DAYS[0]))
            except UsageError:  # the template has no such turn
                continue
            text = _for_any_day(prompter, messages) if prompter.tells_date else example
            if text is None:
                continue
            texts[start + ending] = text
            used.update(token for token in ids if not media or token != media.placeholder_id)
            examples += [] if files else [(example, ids)]
            if pieces := _cut(text.partition(_REPLY)[2] if before is history else text, start, bool(files)):
                forms[(start + ending).replace("system_with", "system_and")] = pieces
    # Some templates write earlier turns differently from the latest: they drop its reasoning, say.
    earlier = texts.get("later", "").partition(_REPLY)[0].replace(_EARLIER, _TEXT)
    is_rewritten = earlier.rstrip(" ") != texts.get("first", "").rstrip(" ")
    special = [token for token in sorted(used) if not prompter.tokenizer.decode([token], skip_special_tokens=True)]
    names = [name for name in prompter.tokenizer.convert_ids_to_tokens(special) if name.strip("▁")]
    markers = dates.markers(piece for form in forms.values() for piece in form.values())
    return {"turns": forms, "special_tokens": names, "history_is_rewritten": is_rewritten, "dates": markers}, examples


def stops(settings: Any, prompter: Prompter) -> tuple[dict[int, str], list[str]]:
    """The tokens and the texts that end a reply: those of the generation settings, and the template's end of turn."""
    tokenizer, ids, texts = prompter.tokenizer, as_list(settings.eos_token_id), as_list(settings.stop_strings)
    ending = _end_of_turn(prompter)
    added = tokenizer.get_added_vocab() if ending else {}
    if markers := [name for name in added if name.strip() and name in ending]:
        ids.append(added[min(markers, key=lambda name: (ending.index(name), -len(name)))])
    elif ending:
        texts.append(ending)
    names = {token: (tokenizer.convert_ids_to_tokens(token) or "") if token < len(tokenizer) else "" for token in ids}
    return names, texts


def _end_of_turn(prompter: Prompter) -> str:
    """What follows a reply. Where the last turn has nothing, that is what starts the next."""
    if not (prompter.has_template and hasattr(prompter.tokenizer, "backend_tokenizer")):
        return ""  # Mistral's tokenizers end every turn with their EOS
    history = [Message("user", _EARLIER), Message("assistant", _REPLY)]
    for messages in (history, [*history, Message("user", _TEXT)]):
        try:
            ids = prompter.chat(messages, reply=False)["input_ids"][0]
        except UsageError:
            continue
        after = prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False).partition(_REPLY)[2]
        if ending := after.partition(_TEXT)[0].rstrip():
            return ending
    return ""


def _for_any_day(prompter: Prompter, messages: list[Message]) -> str | None:
    """A prompt with markers for the date; None if the template computes with it, which no marker can stand for."""
    try:
        text = _rendered(prompter, messages, dates.MARKING_CLOCK)[0]
    except UsageError:
        return None
    for day in dates.SAMPLE_DAYS:
        if dates.filled(text, day) != _rendered(prompter, messages, dates.stopped_clock(day))[0]:
            return None
    return text


def _rendered(prompter: Prompter, messages: list[Message], clock: str) -> tuple[str, list[int]]:
    media = prompter.media
    ids = prompter.chat(messages, clock=clock, **(media.single_unit_options if media else {}))["input_ids"][0].tolist()
    text = prompter.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    if media and messages[-1].media:
        placeholder = prompter.tokenizer.convert_ids_to_tokens(media.placeholder_id)
        count = ids.count(media.placeholder_id) // len(messages[-1].media)
        text = re.sub(f"(?:{re.escape(placeholder)}){{{count}}}", _UNIT, text)
        # An app writes this itself, after a picture's tiles.
        text = text.replace(media.preparation.get("before_thumbnail", "") + _UNIT, _UNIT)
    return text, ids


def _cut(text: str, start: str, has_media: bool) -> dict[str, str] | None:
    marks = {"before_system": _SYSTEM} if start == "first_with_system" else {}
    marks |= {"before_media": _UNIT, "between_media": _UNIT} if has_media else {}
    pieces = {}
    for name, mark in (marks | {"before_text": _TEXT}).items():
        pieces[name], found, text = text.partition(mark)
        if not found:  # the template drops this part, or moves it
            return None
    return pieces | {"after_text": text}
