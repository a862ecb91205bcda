"""How a model thinks and calls tools. No config says so: it is found by trying things on the chat template."""

import functools
import types
from dataclasses import dataclass
from typing import Any

from etkit.errors import UsageError
from etkit.inputs import dates
from etkit.inputs.messages import Message, as_list
from etkit.inputs.prompts import Prompter
from etkit.inputs.tools import Tool
from etkit.spec.device import Markers

Region = dict[str, Any]  # a field of one of transformers' response templates
THINKING, CALLS = "reasoning_content", "tool_calls"  # such fields' names, and those of a message's keys

_NAMES_OF_THINKING = (THINKING, "thinking", "reasoning")
_THINKING_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")]
_JSON_CALLS: Region = {"content": "json"}
# For a model that brings no response template, and for which transformers has none.
_KNOWN_CALLS: list[Region] = [
    {"open": "<tool_call>", "close": "</tool_call>"} | _JSON_CALLS,
    {"open": ["<|tool_call|>", "<tool_call>"], "close": ["<|/tool_call|>", "</tool_call>"]} | _JSON_CALLS,
    {"open": "[TOOL_CALLS]"} | _JSON_CALLS,
    {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
    {"open_pattern": r'<\|python_tag\|>|\A\s*(?=\{\s*"name")'} | _JSON_CALLS,
]

QUESTION, ARGUMENT, _THOUGHT = Message("user", "Textword"), "Argumentword", "Thoughtword"


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass
class SampleCall:
    """A tool, and a call of it, to try a template with."""

    name: str = "toolword"

    @property
    def call(self) -> ToolCall:
        return ToolCall(self.name, {"keyword": ARGUMENT})

    @property
    def tool(self) -> Tool:
        properties = {"keyword": {"type": "string", "description": "A word"}}
        parameters = {"type": "object", "properties": properties, "required": ["keyword"]}
        return {"type": "function", "function": {"name": self.name, "description": "A tool", "parameters": parameters}}


def call_fields(calls: list[ToolCall]) -> dict[str, Any]:
    """For the assistant's message."""
    entries = [{"id": _id(number), "type": "function", "function": vars(call)} for number, call in enumerate(calls)]
    return {CALLS: entries}


def result_message(call: ToolCall, number: int, text: str) -> Message:
    return Message("tool", text, extra={"tool_call_id": _id(number), "name": call.name})


def _id(number: int) -> str:
    return f"call{number:05}"  # some templates insist on nine letters and digits


def parsed_calls(text: str, region: Region, tools: list[Tool]) -> list[ToolCall]:
    """The calls in one region's text, markers included. Raises ValueError if there are none."""
    from transformers.utils.chat_parsing import parse_response

    template = {"start_anchor": "\0", "fields": {CALLS: region | {"repeats": False}}}
    try:
        found = parse_response(text, template, prefix="", tools=tools)[CALLS]
    except KeyError as error:
        raise ValueError("it holds no call") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it can't be parsed: {error.__cause__ or error}") from error
    return [*map(_call, found if isinstance(found, list) else [found])]


def _call(value: Any) -> ToolCall:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("it names no tool")
    arguments = function.get("arguments", function.get("parameters", {}))
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return ToolCall(function["name"], arguments)


class Dialect:
    def __init__(self, prompter: Prompter, model_type: str, turn_ends: list[str]) -> None:
        self._prompter, self._model_type, self._turn_ends = prompter, model_type, [*filter(None, turn_ends)]

    @functools.cached_property
    def response_template(self) -> dict[str, Any]:
        """The checkpoint's own, or else transformers' for its architecture. It may have no fields."""
        from transformers.cli.serving.utils import get_response_template

        found = get_response_template(self._prompter.tokenizer, types.SimpleNamespace(model_type=self._model_type))
        return found if found and self._prompter.has_template else {"fields": {}}

    @functools.cached_property
    def thinking_region(self) -> Region | None:
        fields = self.response_template["fields"]
        for name in _NAMES_OF_THINKING:
            if name in fields:
                return fields[name]
        for opening, closing in _THINKING_MARKERS:
            if closing in self._prompter.template_source:
                return {"open": opening, "close": closing}
        return None

    @property
    def other_regions(self) -> dict[str, Region]:
        """Those of a reply's text."""
        known = (CALLS, *_NAMES_OF_THINKING)
        return {name: region for name, region in self.response_template["fields"].items() if name not in known}

    @functools.cached_property
    def thinking_markers(self) -> Markers | None:
        """If the model can think, between two plain texts."""
        opening, closing = ((self.thinking_region or {}).get(key) for key in ("open", "close"))
        is_plain = isinstance(opening, str) and isinstance(closing, str)
        if is_plain and (self.has_switch or str(closing) in self._prompter.template_source):
            return Markers(open=str(opening), close=str(closing))
        return None

    @functools.cached_property
    def has_switch(self) -> bool:
        if self._prompter.thinking_switch is None:
            return False
        return self._tried([QUESTION], thinking=True) != self._tried([QUESTION], thinking=False)

    def require_thinking(self, thinking: bool | None, system: str | None = None) -> None:
        """Refuse a choice that the model can't follow."""
        if thinking is not None and system and self.has_switch:
            turns = [QUESTION], [Message("system", system), QUESTION]
            usual, own = (self._tried(messages, thinking=thinking).rpartition(QUESTION.text) for messages in turns)
            if own[1] and own[2] != usual[2]:
                cause = f"The system message switches thinking {'off' if thinking else 'on'}, against the option."
                raise UsageError(cause, "Leave out one of the two.")
        if thinking is None or self.has_switch or thinking == bool(self.thinking_markers):
            return
        cause = "This model doesn't think" if thinking else "This model's thinking can't be switched off"
        raise UsageError(f"{cause}: its chat template has no such switch.", "Leave the option out.")

    @functools.cached_property
    def writes_thinking(self) -> bool:
        """Whether the template takes a reply's thinking apart from its content."""
        reply = Message("assistant", "Yes", extra={THINKING: _THOUGHT})
        return _THOUGHT in self._tried([QUESTION, reply], reply=False)

    @functools.cached_property
    def keeps_thinking(self) -> bool:
        """Whether an earlier turn's thinking stays in the prompt."""
        markers = self.thinking_markers or Markers(open="", close="")
        reply = Message("assistant", f"{markers['open']}{_THOUGHT}{markers['close']}Yes")
        if self.writes_thinking:
            reply = Message("assistant", "Yes", extra={THINKING: _THOUGHT})
        return _THOUGHT in self._tried([QUESTION, reply, QUESTION])

    @functools.cached_property
    def sample_call(self) -> str | None:
        """A reply with a call, if the template takes calls apart from the content and writes them by itself."""
        sample = SampleCall()
        reply = Message("assistant", "", extra=call_fields([sample.call]))
        whole = self._tried([QUESTION, reply, result_message(sample.call, 0, "Yes")], tools=[sample.tool])
        if ARGUMENT not in whole:
            return None
        start = self._tried([QUESTION], tools=[sample.tool]).partition(QUESTION.text)[2]
        text = whole.partition(QUESTION.text)[2].removeprefix(start)
        return text[: self.end_of_turn(text, text.index(ARGUMENT))]

    def end_of_turn(self, text: str, start: int) -> int:
        """Where a model would stop, from `start` on."""
        return min((text.index(end, start) for end in self._turn_ends if end in text[start:]), default=len(text))

    def require_tools(self) -> str:
        """Refuse a model that takes none. Returns a prompt with one."""
        prompt = self._tried([QUESTION], tools=[SampleCall().tool])
        if SampleCall().name not in prompt:
            raise UsageError(
                "This model takes no tools: its chat template leaves them out.",
                "Take a model that was trained with tools, or ask for JSON with a schema.",
            )
        return prompt

    @functools.cached_property
    def call_region(self) -> Region:
        prompt, tools = self.require_tools(), [SampleCall().tool]
        own = self.response_template["fields"].get(CALLS)
        if own and getattr(self._prompter.tokenizer, "response_template", None):
            return own
        regions = [own, *_KNOWN_CALLS] if own else _KNOWN_CALLS
        if self.sample_call:
            fitting = [region for region in regions if self._reads_sample(region, tools)]
        else:  # the template writes no calls, so the marker is looked for in its instructions, or else elsewhere
            places = prompt, self._prompter.template_source, self._prompter.tokenizer.get_added_vocab()
            named = [(region, as_list(region["open"])[0]) for region in regions if "open" in region]
            fitting = [region for place in places for region, marker in named if marker in place]
        if fitting:
            return fitting[0]
        raise UsageError(
            "etkit doesn't know how this model writes its tool calls.",
            "Give its tokenizer a `response_template`, as transformers describes it, and export it again.",
        )

    def _reads_sample(self, region: Region, tools: list[Tool]) -> bool:
        try:
            return parsed_calls(self.sample_call or "", region, tools) == [SampleCall().call]
        except ValueError:
            return False

    def _tried(self, messages: list[Message], **options: Any) -> str:
        """The prompt's text; or none, if the template refuses it."""
        try:
            return self._prompter.spelt(self._prompter.chat(messages, clock=dates.SAMPLE_CLOCK, **options))
        except UsageError:
            return ""
