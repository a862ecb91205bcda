"""From what a user says and attaches to the processor's output."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from etkit.errors import UsageError, require_type
from etkit.inputs import adapters
from etkit.inputs.attachments import Reader, processor_blamed
from etkit.inputs.messages import Attachment, Detail, Inputs, Message, Part, Source, media_sources
from etkit.inputs.stitching import Prompt
from etkit.inputs.units import read_prompt
from etkit.spec.media import Medium
from etkit.text import read_text

CHARACTERS_PER_POSITION = 100  # no prompt that fits the context is longer than this many characters for each position
_SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates switch thinking


class Prompter:
    def __init__(self, processor: Any, media: Sequence[Medium], context: int) -> None:
        self.media, self._context = media, context
        self.adapter = adapters.find(processor)(processor)
        self.tokenizer, self.has_template = self.adapter.tokenizer, self.adapter.has_template
        self.template_source = "".join(str(part.chat_template or "") for part in (processor, self.tokenizer))
        self.tells_date = "strftime_now" in self.template_source
        self.thinking_switch = next((name for name in _SWITCHES if name in self.template_source), None)
        self.reader = Reader(self.adapter, media, context)

    def read(self, images: Any = (), audio: Any = (), videos: Any = ()) -> list[Any]:
        """Open a message's files."""
        return self.reader.read(media_sources(images, audio, videos), "high")

    def message(self, sources: Sequence[Source], detail: Detail = "high", role: str = "user") -> Message:
        """A turn of texts and files, in their order."""
        parts: list[Part] = []
        text = ""
        for part in self.reader.read(sources, detail):
            if isinstance(part, str):
                text += part
            else:
                parts += [text, part] if text else [part]
                text = ""
        return Message(role, text, parts, detail=detail)

    def read_text(self, path: Path) -> str:
        """A prompt in a file, without the blank lines that editors leave around it."""
        text = read_text(path, self._context * CHARACTERS_PER_POSITION + 1)
        self.reader.require_room(len(text) / CHARACTERS_PER_POSITION)
        if not text.strip():
            raise UsageError(f"{path} is empty.", "Write the prompt into it.")
        return text.strip("\n")

    def chat(
        self, messages: Sequence[Message], *, reply: bool = True, tools: Any = None, thinking: bool | None = None,
        clock: str = "",
    ) -> Inputs:  # fmt: skip
        """A conversation through the chat template, up to the reply's start if `reply`.

        `clock` is from `etkit.inputs.dates`.
        """
        if not self.has_template:  # a base model continues the text
            return self._untemplated("".join(map(self.adapter.with_placeholders, messages)), messages)
        template = clock + self.adapter.template(tools) if clock and self.tells_date else None
        variables = {self.thinking_switch: thinking} if self.thinking_switch and thinking is not None else {}
        with self._checked("".join(part for message in messages for part in message.parts if isinstance(part, str))):
            messages, keywords = self._for_processor(messages)
            return self.adapter.chat(messages, adapters.ChatOptions(reply, tools, template, variables, keywords))

    def raw(self, text: str, media: Sequence[Attachment] = (), detail: Detail = "high") -> Inputs:
        """Text as it is, with the model's own placeholder where each of `media` goes."""
        return self._untemplated(text, [Message("user", text, list(media), detail=detail)])

    def transcription(self, source: Any, language: str | None) -> Inputs:
        """The request for a recording's transcript."""
        require_type("language", language, str | None, "a code such as 'en'")
        [clip] = self.read(audio=[source])
        return self.adapter.transcription(clip, language) or self.chat([_request_in_words(clip, language)])

    def spelt(self, inputs: Inputs, start: int = 0) -> str:
        """A prompt's text, from its token number `start`."""
        ids = inputs["input_ids"][0, start:].tolist()
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def prompt(self, inputs: Mapping[str, Any]) -> Prompt:
        """A processor's output, checked, and with its media matched to their placeholders."""
        return read_prompt(inputs, self.media, self.adapter)

    def _untemplated(self, text: str, messages: Sequence[Message]) -> Inputs:
        with self._checked(text):
            messages, keywords = self._for_processor(messages)
            return self.adapter.raw(text, [item for message in messages for item in message.media], keywords)

    def _for_processor(self, messages: Sequence[Message]) -> tuple[Sequence[Message], dict[str, Any]]:
        """A processor's options hold for all pictures. So where one has low detail, each is resized beforehand."""

        keywords = self.adapter.video_keywords([item for message in messages for item in message.media])
        if any(turn.detail == "low" and isinstance(item, Image.Image) for turn in messages for item in turn.media):
            return [*map(self._resized, messages)], keywords | dict(self.adapter.resized_keywords)
        return messages, keywords

    def _resized(self, turn: Message) -> Message:
        medium, resized = self.reader.medium("image"), self.adapter.resized
        parts = [resized(part, medium, turn.detail) if isinstance(part, Image.Image) else part for part in turn.before]
        return dataclasses.replace(turn, before=parts)

    @contextlib.contextmanager
    def _checked(self, text: str) -> Iterator[None]:
        self.reader.require_room(len(text) / CHARACTERS_PER_POSITION)
        if re.search("[\ud800-\udfff]", text):
            raise UsageError("The text has half of a character, or bytes that are not UTF-8.", "Mend its encoding.")
        with processor_blamed():
            yield


def _request_in_words(clip: Attachment, language: str | None) -> Message:
    spoken = f" It is in the language with the code '{language}'." if language else ""
    return Message("user", f"Transcribe the speech into written text.{spoken}", [clip])
