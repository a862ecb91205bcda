"""Mistral's tokenizers build prompts in code, and take audio as an encoded file."""

import base64
import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

from etkit.errors import UsageError
from etkit.inputs.adapters.base import Adapter, ChatOptions
from etkit.inputs.messages import Attachment, Inputs, Message


class Mistral(Adapter):
    classes = ("MistralCommonBackend",)
    ends_turns_with_eos = True

    @property
    def has_template(self) -> bool:
        return True

    @property
    def _rate(self) -> int:
        return self.processor.feature_extractor.sampling_rate

    def chat(self, messages: Sequence[Message], options: ChatOptions) -> Inputs:
        """The processor drops the tools on their way to the tokenizer."""
        with_tools = functools.partial(self.tokenizer.apply_chat_template, tools=options.tools or None)
        with mock.patch.object(self.tokenizer, "apply_chat_template", with_tools):
            return super().chat(messages, options)

    def template_keywords(self, options: ChatOptions) -> dict[str, Any]:
        return super().template_keywords(options) if options.reply else {"continue_final_message": True}

    def content(self, message: Message) -> str | list[dict[str, Any]]:
        return super().content(message) if message.media else message.text

    def part(self, attachment: Attachment) -> dict[str, Any]:
        import soundfile

        file = io.BytesIO()
        soundfile.write(file, attachment, self._rate, "FLOAT", format="WAV")
        return {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}

    def raw(self, text: str, media: Sequence[Attachment], keywords: Mapping[str, Any]) -> Inputs:
        if media:
            raise UsageError("This model takes audio through its chat template only.", "Leave out --raw.")
        return super().raw(text, media, keywords)

    def token_bytes(self) -> list[bytes] | None:
        tekken = self.tokenizer.tokenizer.instruct_tokenizer.tokenizer
        if not hasattr(tekken, "id_to_byte_piece"):
            return None
        return [b"" if tekken.is_special(token) else tekken.id_to_byte_piece(token) for token in range(tekken.n_words)]

    def transcription(self, clip: Attachment, language: str | None) -> Inputs:
        code = language and language.strip().lower()
        try:
            return dict(self.processor.apply_transcription_request([clip], "etkit", code, self._rate, ["WAV"]))
        except ValueError as error:
            raise UsageError(f"'{language}' is not a language code.", "Give two letters, such as en or fr.") from error


ADAPTER = Mistral
