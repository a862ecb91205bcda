"""The usual processor, and the points at which another can differ from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from etkit.errors import UsageError
from etkit.inputs.messages import Attachment, Detail, Frames, Inputs, Message, Part, kind_of
from etkit.spec.media import Medium

KEEP_SIZES = {"images_kwargs": {"do_resize": False}}
_ARGUMENTS = {"image": "images", "audio": "audio", "video": "videos"}  # of a processor


@dataclass(frozen=True)
class ChatOptions:
    reply: bool  # go on to the start of a reply
    tools: Any
    template: str | None  # in place of the model's own
    variables: Mapping[str, Any]  # of the template
    keywords: Mapping[str, Any]  # for the processor


class Adapter:
    classes: ClassVar[tuple[str, ...]] = ()  # of the processors or tokenizers that it is for
    further_outputs: ClassVar[tuple[str, ...]] = ()  # of the processor, beside the ids and each medium's own
    resized_keywords: ClassVar[Mapping[str, Any]] = {}  # with which the processor keeps the size that `resized` gives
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

    def picture_tokens(self, picture: Image.Image, medium: Medium) -> int:
        return medium.tokens_per_unit

    def resized(self, picture: Image.Image, medium: Medium, detail: Detail) -> Image.Image:
        """The picture at a size of which the processor makes its usual tiles, or for low detail a single one."""
        return picture

    def frame_indices(self, metadata: Mapping[str, Any], **options: Any) -> list[int]:
        """The frames that the processor would take of a video."""
        from transformers.video_utils import VideoMetadata

        indices = self.processor.video_processor.sample_frames(VideoMetadata(**metadata), **options)
        return [int(index) for index in indices]

    def resized_frame(self, frame: Tensor, count: int) -> Tensor:
        """One of `count` frames [3, height, width] as the processor would resize it, so that few bytes are kept."""
        raise NotImplementedError

    def video_keywords(self, media: Sequence[Attachment]) -> dict[str, Any]:
        """With which the processor takes frames that are sampled and resized already."""
        metadata = [attachment.metadata for attachment in media if isinstance(attachment, Frames)]
        if not metadata:
            return {}
        return {"do_sample_frames": False, "videos_kwargs": {"do_resize": False, "video_metadata": metadata}}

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
        if options.keywords:
            keywords["processor_kwargs"] = dict(options.keywords)
        inputs = self.processor.apply_chat_template(turns, **keywords)
        return dict(inputs) if self.takes_media else _text_inputs(inputs)

    def template_keywords(self, options: ChatOptions) -> dict[str, Any]:
        optional = {"tools": options.tools, "chat_template": options.template}
        given = {name: value for name, value in optional.items() if value}
        return {"add_generation_prompt": options.reply, **given, **options.variables}

    def content(self, message: Message) -> str | list[dict[str, Any]]:
        if not self.takes_media:
            return message.text
        return [{"type": "text", "text": part} if isinstance(part, str) else self.part(part) for part in message.parts]

    def part(self, attachment: Attachment) -> dict[str, Any]:
        kind = kind_of(attachment)
        return {"type": kind, kind: _data(attachment)}

    def with_placeholders(self, message: Message) -> str:
        def text(part: Part) -> str:
            return part if isinstance(part, str) else getattr(self.processor, f"{kind_of(part)}_token")

        return "".join(map(text, message.parts))

    def raw(self, text: str, media: Sequence[Attachment], keywords: Mapping[str, Any]) -> Inputs:
        if not media:
            return _text_inputs(self.tokenizer(text, return_tensors="pt"))
        by_kind: dict[str, list[Any]] = {}
        for attachment in media:
            by_kind.setdefault(_ARGUMENTS[kind_of(attachment)], []).append(_data(attachment))
        return dict(self.processor(text=text, return_tensors="pt", **by_kind, **keywords))

    def transcription(self, clip: Attachment, language: str | None) -> Inputs | None:
        """The model's own form of the request for a transcript. Without one, it is asked in words."""
        return None

    def token_bytes(self) -> list[bytes] | None:
        """Each token's, where the tokenizer has no tokenizer.json to say so. A control token's are empty."""
        return None

    # After the processor.

    def unit_data(self, inputs: Mapping[str, Any], medium: Medium, name: str) -> list[Tensor]:
        """The encoder's units in `inputs[name]`."""
        data = torch.as_tensor(inputs[name]).to("cpu", torch.float32)
        if data.dim() < len(medium.unit_shape) - 1 or not data.numel():
            raise UsageError(f"`{name}` has the shape {tuple(data.shape)}.", "Use the bundle's own processor.")
        return list(data.reshape(-1, 1, *data.shape[1 - len(medium.unit_shape) :]))

    def unit_tokens(self, inputs: Mapping[str, Any], medium: Medium, units: list[Tensor]) -> list[int]:
        """How many placeholders each unit fills."""
        return [medium.tokens_per_unit] * len(units)


def on_pixels(picture: Image.Image, function: Callable[[Tensor], Tensor]) -> Image.Image:
    """What a processor's function of bytes [3, height, width] makes of a picture."""
    return Image.fromarray(function(torch.from_numpy(np.array(picture)).permute(2, 0, 1)).permute(1, 2, 0).numpy())


def size_of(**sides: int) -> Any:
    """A size as processors take it."""
    from transformers.image_utils import SizeDict

    return SizeDict(**sides)


def _data(attachment: Attachment) -> Any:
    return attachment.pixels if isinstance(attachment, Frames) else attachment


def class_names(thing: object) -> set[str]:
    """Of its class and that one's bases. To import transformers' classes for `isinstance` would take a second."""
    return {base.__name__ for base in type(thing).__mro__}


def _text_inputs(encoded: Mapping[str, Tensor]) -> Inputs:
    """Some tokenizers add `token_type_ids` by default, which are no part of a prompt."""
    return {name: value for name, value in encoded.items() if name != "token_type_ids"}
