"""Granite Speech has a chat template for text alone, and clips of any length."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from etkit.inputs.adapters.base import Adapter, ChatOptions
from etkit.inputs.messages import Inputs, Message
from etkit.spec.media import Medium


class GraniteSpeech(Adapter):
    classes = ("GraniteSpeechProcessor",)
    further_outputs = ("input_features_mask",)

    def template(self, tools: Any) -> str:
        return self.tokenizer.get_chat_template(tools=tools)

    def chat(self, messages: Sequence[Message], options: ChatOptions) -> Inputs:
        turns = [{"role": turn.role, "content": self.with_placeholders(turn), **turn.extra} for turn in messages]
        text = self.tokenizer.apply_chat_template(turns, tokenize=False, **self.template_keywords(options))
        return self.raw(text, [clip for message in messages for clip in message.media], options.keywords)

    def unit_tokens(self, inputs: Mapping[str, Any], medium: Medium, units: list[Tensor]) -> list[int]:
        if "input_features_mask" in inputs:
            return inputs["input_features_mask"].sum(1).tolist()
        return super().unit_tokens(inputs, medium, units)


ADAPTER = GraniteSpeech
