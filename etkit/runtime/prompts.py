"""From what a user says and attaches to the processor's output."""

import base64
import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etkit.bundle.manifest import Media
from etkit.errors import EtkitError, UsageError, first_line, require_type
from etkit.runtime.media import read_audio, read_image
from etkit.text import read_text

CHARACTERS_PER_POSITION = 100  # no prompt that fits the context is longer than this many characters for each position

Inputs = dict[str, Any]


def as_list(items: Any) -> list[Any]:
    """One text, file, picture or array is a list of one."""
    is_one = isinstance(items, str | bytes) or getattr(items, "ndim", 0) == 1 or not isinstance(items, Iterable)
    return [] if items is None else [items] if is_one else list(items)


@dataclass
class Message:
    role: str
    text: str
    media: list[Any] = field(default_factory=list)  # pictures or samples, as `Prompter.read` gives them
    extra: dict[str, Any] = field(default_factory=dict)  # for the template: `tool_calls`, say


class Prompter:
    def __init__(self, processor: Any, media: Media | None, context: int) -> None:
        self.processor, self.media, self._context = processor, media, context
        self.tokenizer = processor.tokenizer if media else processor
        # Mistral's tokenizers build prompts in code, and take audio as an encoded file.
        self._is_mistral = type(self.tokenizer).__name__ == "MistralCommonBackend"
        self.has_template = bool(self._is_mistral or processor.chat_template or self.tokenizer.chat_template)
        self.tells_date = any("strftime_now" in str(part.chat_template) for part in (processor, self.tokenizer))
        self.transcribes = hasattr(processor, "apply_transcription_request")

    def read(self, images: Sequence[Any] = (), audio: Sequence[Any] = ()) -> list[Any]:
        """Open a message's files."""
        images, audio = as_list(images), as_list(audio)
        for modality, files in (("image", images), ("audio", audio)):
            if len(files) and (self.media is None or self.media.modality != modality):
                raise UsageError(
                    f"This bundle has no {modality} encoder.",
                    f"Leave out the {modality}, or use a model that takes it.",
                )
        if self.media is None:
            return []
        if self.media.variable_axis is None:
            self._check_room((len(images) + len(audio)) * self.media.tokens_per_unit)
        if self.media.audio:
            return self._read_clips(audio, self.media.audio.sample_rate, self.media.audio.max_seconds)
        pictures = [read_image(image) for image in images]
        if self.media.patches:  # the processor would choose a resolution of its own
            size = self.media.unit_shape[3], self.media.unit_shape[2]
            return [picture.resize(size, int(self.processor.image_processor.resample)) for picture in pictures]
        if pictures and self.media.preparation.get("split"):  # tiles take memory: count them before they are made
            sizes = [(picture.height, picture.width) for picture in pictures]
            tiles = sum(self.processor._get_num_multimodal_tokens(image_sizes=sizes).num_image_patches)
            self._check_room(tiles * self.media.tokens_per_unit)
        return pictures

    def read_text(self, path: Path) -> str:
        """A prompt in a file, without the blank lines that editors leave around it."""
        text = read_text(path, self._context * CHARACTERS_PER_POSITION + 1)
        self._check_room(len(text) / CHARACTERS_PER_POSITION)
        if not text.strip():
            raise UsageError(f"{path} is empty.", "Write the prompt into it.")
        return text.strip("\n")

    def _read_clips(self, files: Sequence[Any], rate: int, max_seconds: int) -> list[Any]:
        assert self.media and self.media.audio
        clips = [read_audio(file, rate, max_seconds) for file in files]
        units = sum(-(-len(clip) // (rate * self.media.audio.unit_seconds)) for clip in clips)
        if self.media.variable_axis is None and units * self.media.audio.unit_seconds > max_seconds:
            raise UsageError(
                f"These clips, each rounded up to {self.media.audio.unit_seconds} s, "
                f"are longer than the {max_seconds} s that this bundle takes.",
                "Give fewer, or export with a larger --context.",
            )
        return clips

    def _check_room(self, positions: float) -> None:
        if positions > self._context:
            raise UsageError(
                f"The prompt is too long for this bundle's context of {self._context:,} positions.",
                "Shorten it, or export with a larger --context.",
            )

    def chat(
        self,
        messages: Sequence[Message],
        *,
        reply: bool = True,
        tools: Any = None,
        clock: str = "",
        **processor_options: Any,
    ) -> Inputs:
        """A conversation through the chat template, up to the reply's start if `reply`. `clock` is from etkit.dates."""
        media = [item for message in messages for item in message.media]
        if not self.has_template:  # a base model continues the text
            return self.raw("".join(self._with_placeholders(message) for message in messages), media)
        options: dict[str, Any] = {"add_generation_prompt": reply, **({"tools": tools} if tools else {})}
        if clock and self.tells_date:
            options["chat_template"] = clock + self._template(tools)
        if self._is_mistral and not reply:
            options = {"continue_final_message": True}
        with self._checked("".join(message.text for message in messages)):
            if self.media and self.media.placeholder_text:
                turns = [{"role": message.role, "content": self._with_placeholders(message)} for message in messages]
                return self.raw(self.tokenizer.apply_chat_template(turns, tokenize=False, **options), media)
            turns = [{"role": message.role, "content": self._content(message), **message.extra} for message in messages]
            options |= {"processor_kwargs": processor_options} if processor_options else {}
            options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = self.processor.apply_chat_template(turns, **options)
            return dict(inputs) if self.media else _text_inputs(inputs)

    def raw(self, text: str, media: Sequence[Any] = ()) -> Inputs:
        """Text as it is, with the model's own placeholder where each of `media` goes."""
        if media and self._is_mistral:
            raise UsageError("This model takes audio through its chat template only.", "Leave out --raw.")
        with self._checked(text):
            if self.media and media:
                keyword = "audio" if self.media.audio else "images"
                return dict(self.processor(text=text, return_tensors="pt", **{keyword: list(media)}))
            return _text_inputs(self.tokenizer(text, return_tensors="pt"))

    def transcription(self, clip: Any, language: str | None) -> Inputs:
        """The request for a transcript: the model's own where it has one, otherwise in words."""
        assert self.media and self.media.audio
        require_type("language", language, str | None, "a code such as 'en'")
        if not self.transcribes:
            spoken = f" It is in the language with the code '{language}'." if language else ""
            return self.chat([Message("user", f"Transcribe the speech into written text.{spoken}", [clip])])
        try:
            request = self.processor.apply_transcription_request
            return dict(
                request([clip], "etkit", language and language.strip().lower(), self.media.audio.sample_rate, ["WAV"])
            )
        except ValueError as error:
            raise UsageError(f"'{language}' is not a language code.", "Give two letters, such as en or fr.") from error

    def _template(self, tools: Any) -> str:
        own = self.media and not self.media.placeholder_text and self.processor.chat_template
        return own if isinstance(own, str) else self.tokenizer.get_chat_template(tools=tools)

    def _with_placeholders(self, message: Message) -> str:
        if not (self.media and message.media):
            return message.text
        placeholder = self.media.placeholder_text or getattr(self.processor, f"{self.media.modality}_token")
        return placeholder * len(message.media) + message.text

    def _content(self, message: Message) -> Any:
        if self.media is None or (self._is_mistral and not message.media):
            return message.text
        kind = self.media.modality
        parts = [{"type": kind, **(self._as_wav(item) if self._is_mistral else {kind: item})} for item in message.media]
        return parts + ([{"type": "text", "text": message.text}] if message.text or not parts else [])

    def _as_wav(self, clip: Any) -> dict[str, str]:
        import soundfile

        assert self.media and self.media.audio
        soundfile.write(buffer := io.BytesIO(), clip, self.media.audio.sample_rate, "FLOAT", format="WAV")
        return {"base64": base64.b64encode(buffer.getvalue()).decode()}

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


def _text_inputs(encoded: Any) -> Inputs:
    """Some tokenizers add `token_type_ids` by default, which are no part of a prompt."""
    return {name: value for name, value in encoded.items() if name != "token_type_ids"}
