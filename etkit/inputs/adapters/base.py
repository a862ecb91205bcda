"""The usual processor, and the points at which another can differ from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from etkit.inputs.messages import Attachment, Inputs, Message, modality_of
from etkit.spec.media import Medium


@dataclass(frozen=True)
class ChatOptions:
    reply: bool  # go on to the start of a reply
    tools: Any
    template: str | None  # in place of the model's own
    one_unit: bool  # cut no picture into tiles


class Adapter:
    classes: ClassVar[tuple[str, ...]] = ()  # of the processors or tokenizers that it is for
    further_outputs: ClassVar[tuple[str, ...]] = ()  # of the processor, beside the ids and each medium's own
    one_unit_options: ClassVar[Mapping[str, Any]] = {}  # with which the processor makes one tile of a picture
    ends_turns_with_eos: ClassVar[bool] = False  # and so has no other end of turn to look for

    def __init__(self, processor: Any) -> None:
        """A text model's processor is its tokenizer."""
        self.processor = processor
        self.takes_media = "ProcessorMixin" in class_names(processor)
        self.tokenizer = processor.tokenizer if self.takes_media else processor

    # Before the processor.

    def fitted(self, picture: Image.Image, medium: Medium) -> Image.Image:
        """The picture as the processor has to get it, to give units of the bundle's shape."""
        return picture

    def count_tiles(self, pictures: Sequence[Image.Image]) -> int:
        return len(pictures)

    # Prompts.

    @property
    def has_template(self) -> bool:
        return bool(self.processor.chat_template or self.tokenizer.chat_template)

    def template(self, tools: Any) -> str:
        own = self.processor.chat_template if self.takes_media else None
        return own if isinstance(own, str) else self.tokenizer.get_chat_template(tools=tools)

    def chat(self, messages: Sequence[Message], options: ChatOptions) -> Inputs:
        turns = [{"role": message.role, "content": self.content(message), **message.extra} for message in messages]
        keywords = self.template_keywords(options) | {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        if options.one_unit and self.one_unit_options:
            keywords["processor_kwargs"] = dict(self.one_unit_options)
        inputs = self.processor.apply_chat_template(turns, **keywords)
        return dict(inputs) if self.takes_media else _text_inputs(inputs)

    def template_keywords(self, options: ChatOptions) -> dict[str, Any]:
        optional = {"tools": options.tools, "chat_template": options.template}
        return {"add_generation_prompt": options.reply} | {name: value for name, value in optional.items() if value}

    def content(self, message: Message) -> str | list[dict[str, Any]]:
        if not self.takes_media:
            return message.text
        parts = [self.part(attachment) for attachment in message.media]
        if message.text or not parts:
            parts.append({"type": "text", "text": message.text})
        return parts

    def part(self, attachment: Attachment) -> dict[str, Any]:
        modality = modality_of(attachment)
        return {"type": modality, modality: attachment}

    def with_placeholders(self, message: Message) -> str:
        placeholders = (getattr(self.processor, f"{modality_of(attachment)}_token") for attachment in message.media)
        return "".join(placeholders) + message.text

    def raw(self, text: str, media: Sequence[Attachment]) -> Inputs:
        if not media:
            return _text_inputs(self.tokenizer(text, return_tensors="pt"))
        keywords: dict[str, list[Attachment]] = {}
        for attachment in media:
            keywords.setdefault("images" if modality_of(attachment) == "image" else "audio", []).append(attachment)
        return dict(self.processor(text=text, return_tensors="pt", **keywords))

    def transcription(self, clip: Attachment, language: str | None) -> Inputs | None:
        """The model's own form of the request for a transcript. Without one, it is asked in words."""
        return None

    # After the processor.

    def unit_data(self, inputs: Mapping[str, Any], medium: Medium) -> Tensor:
        """The medium's data, whose last axes are a unit's."""
        return torch.as_tensor(inputs[medium.input_name]).to("cpu", torch.float32)

    def unit_tokens(self, inputs: Mapping[str, Any], medium: Medium, units: int) -> list[int]:
        """How many placeholders each unit fills."""
        return [medium.tokens_per_unit] * units


def class_names(thing: object) -> set[str]:
    """Of its class and that one's bases. To import transformers' classes for `isinstance` would take a second."""
    return {base.__name__ for base in type(thing).__mro__}


def _text_inputs(encoded: Mapping[str, Tensor]) -> Inputs:
    """Some tokenizers add `token_type_ids` by default, which are no part of a prompt."""
    return {name: value for name, value in encoded.items() if name != "token_type_ids"}
