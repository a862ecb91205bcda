"""From what a user says and attaches to the processor's output."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etkit.errors import EtkitError, UsageError, first_line, require_type
from etkit.inputs import adapters
from etkit.inputs.messages import Attachment, Inputs, Message, as_list
from etkit.inputs.pictures import read_image
from etkit.inputs.sounds import read_audio
from etkit.inputs.stitching import Prompt
from etkit.inputs.units import read_prompt
from etkit.spec.media import Medium, Modality
from etkit.text import read_text

CHARACTERS_PER_POSITION = 100  # no prompt that fits the context is longer than this many characters for each position


class Prompter:
    def __init__(self, processor: Any, media: Sequence[Medium], context: int) -> None:
        self.media, self._context = media, context
        self.adapter = adapters.find(processor)(processor)
        self.tokenizer, self.has_template = self.adapter.tokenizer, self.adapter.has_template
        self.tells_date = any("strftime_now" in str(part.chat_template) for part in (processor, self.tokenizer))

    def medium(self, modality: Modality) -> Medium:
        for medium in self.media:
            if medium.modality == modality:
                return medium
        raise UsageError(
            f"This bundle has no {modality} encoder.", f"Leave out the {modality}, or use a model that takes it."
        )

    def read(self, images: Any = (), audio: Any = ()) -> list[Attachment]:
        """Open a message's files."""
        given: dict[Modality, list[Any]] = {"image": as_list(images), "audio": as_list(audio)}
        wanted = [(self.medium(modality), sources) for modality, sources in given.items() if sources]
        return [attachment for medium, sources in wanted for attachment in self.read_as(medium, sources)]

    def read_as(self, medium: Medium, sources: Sequence[Any]) -> list[Attachment]:
        if medium.variable_axis is None:
            self._check_room(len(sources) * medium.tokens_per_unit)
        if medium.audio:
            return _read_clips(sources, medium)
        pictures = [self.adapter.fitted(read_image(source), medium) for source in sources]
        self._check_room(self.adapter.count_tiles(pictures) * medium.tokens_per_unit)  # before they take memory
        return list(pictures)

    def read_text(self, path: Path) -> str:
        """A prompt in a file, without the blank lines that editors leave around it."""
        text = read_text(path, self._context * CHARACTERS_PER_POSITION + 1)
        self._check_room(len(text) / CHARACTERS_PER_POSITION)
        if not text.strip():
            raise UsageError(f"{path} is empty.", "Write the prompt into it.")
        return text.strip("\n")

    def chat(
        self,
        messages: Sequence[Message],
        *,
        reply: bool = True,
        tools: Any = None,
        clock: str = "",
        one_unit: bool = False,
    ) -> Inputs:
        """A conversation through the chat template, up to the reply's start if `reply`.

        `clock` is from `etkit.inputs.dates`. With `one_unit`, no picture is cut into tiles.
        """
        if not self.has_template:  # a base model continues the text
            text = "".join(map(self.adapter.with_placeholders, messages))
            return self.raw(text, [attachment for message in messages for attachment in message.media])
        template = clock + self.adapter.template(tools) if clock and self.tells_date else None
        with self._checked("".join(message.text for message in messages)):
            return self.adapter.chat(messages, adapters.ChatOptions(reply, tools, template, one_unit))

    def raw(self, text: str, media: Sequence[Attachment] = ()) -> Inputs:
        """Text as it is, with the model's own placeholder where each of `media` goes."""
        with self._checked(text):
            return self.adapter.raw(text, media)

    def transcription(self, source: Any, language: str | None) -> Inputs:
        """The request for a recording's transcript."""
        require_type("language", language, str | None, "a code such as 'en'")
        [clip] = self.read(audio=[source])
        return self.adapter.transcription(clip, language) or self.chat([_request_in_words(clip, language)])

    def prompt(self, inputs: Mapping[str, Any]) -> Prompt:
        """A processor's output, checked, and with its media matched to their placeholders."""
        return read_prompt(inputs, self.media, self.adapter)

    def _check_room(self, positions: float) -> None:
        if positions > self._context:
            raise UsageError(
                f"The prompt is too long for this bundle's context of {self._context:,} positions.",
                "Shorten it, or export with a larger --context.",
            )

    @contextlib.contextmanager
    def _checked(self, text: str) -> Iterator[None]:
        self._check_room(len(text) / CHARACTERS_PER_POSITION)
        try:
            yield
        except EtkitError:
            raise
        except Exception as error:  # templates and processors raise whatever they like
            raise UsageError(
                f"The model's processor rejects this prompt: {first_line(error)}.", "Change the prompt or its media."
            ) from error


def _read_clips(sources: Sequence[Any], medium: Medium) -> list[Attachment]:
    audio = medium.audio
    assert audio is not None
    clips = [read_audio(source, audio.sample_rate, audio.max_seconds) for source in sources]
    units = sum(math.ceil(len(clip) / (audio.sample_rate * audio.unit_seconds)) for clip in clips)
    if medium.variable_axis is None and units * audio.unit_seconds > audio.max_seconds:
        raise UsageError(
            f"These clips, each rounded up to {audio.unit_seconds} s, "
            f"are longer than the {audio.max_seconds} s that this bundle takes.",
            "Give fewer, or export with a larger --context.",
        )
    return list(clips)


def _request_in_words(clip: Attachment, language: str | None) -> Message:
    spoken = f" It is in the language with the code '{language}'." if language else ""
    return Message("user", f"Transcribe the speech into written text.{spoken}", [clip])
