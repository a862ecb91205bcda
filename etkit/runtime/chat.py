"""A conversation with a language model's bundle."""

import copy
import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from etkit.errors import UsageError, first_line, require_type
from etkit.inputs.dialect import THINKING, ToolCall, call_fields, result_message
from etkit.inputs.messages import Detail, Inputs, Message, as_list, content_sources, media_sources, refuse_options_in
from etkit.inputs.tools import tool_schemas
from etkit.quiet import quiet
from etkit.runtime.history import History
from etkit.runtime.options import chosen_options
from etkit.runtime.reading import ReplyReader, WrittenCall, malformed, regions_of
from etkit.runtime.replies import ChatReply, OnText

if TYPE_CHECKING:
    from etkit.runtime.model import Model

_LONGEST_OPEN_ENDED = 2048  # the default where a reply that is cut short would be of no use: with thinking or a schema
_PROMPT_END = 32  # tokens, which cover what a template writes of a reply


class Chat:
    """Each turn is templated with its whole history, and only what the cache lacks is computed."""

    def __init__(self, model: "Model", system: str | None, tools: Any, thinking: bool | None) -> None:
        require_type("thinking", thinking, bool | None, "True, False or None")
        self._model, self._tools, self._thinking = model, tool_schemas(tools), thinking
        with model.lock, quiet():
            self._regions = regions_of(model.dialect, bool(self._tools), is_verbatim=False)
        self.messages: list[Message] = []
        self.waiting_calls: list[ToolCall] = []  # those of the last reply
        self.set_system(system)

    def set_system(self, system: str | None) -> None:
        """Replace the system message, and keep the turns."""
        require_type("system", system, str | None, "the system message's text")
        with self._model.lock, quiet():
            self._model.dialect.require_thinking(self._thinking, system)
        turns = [message for message in self.messages if message.role != "system"]
        self.messages = [Message("system", system), *turns] if system else turns

    def reset(self) -> None:
        """Forget the turns, and keep the system message."""
        self.messages, self.waiting_calls = [message for message in self.messages if message.role == "system"], []

    def send(
        self,
        text: str | list[Any],
        images: Sequence[Any] = (),
        audio: Sequence[Any] = (),
        on_text: OnText = None,
        *,
        videos: Sequence[Any] = (),
        detail: Detail = "high",
        **options: Any,
    ) -> ChatReply:
        """Add a turn and its reply. A turn that fails, or ends before any text, leaves the conversation as it was.

        The media go before `text`. For another order, `text` can be a list of parts in transformers' form.
        `options` are `schema`, `on_thinking`, and those of `generate()`.
        """
        require_type("text", text, str | list, "the message's text, or a list of its parts")
        sources = media_sources(images, audio, videos) + content_sources(text)
        refuse_options_in(text)
        if all(kind == "text" and not source.strip() for kind, source in sources):
            raise UsageError("The prompt is empty.", "Give some text.")
        with self._model.lock:
            return self._go_on([self._model.prompter.message(sources, detail)], on_text, **options)

    def send_tool_results(self, results: Sequence[Any], on_text: OnText = None, **options: Any) -> ChatReply:
        """Answer each of the last reply's `tool_calls`, in their order. A result that is no text is sent as JSON."""
        require_type("results", results, list | tuple, "a list, with a result for each call")
        with self._model.lock:
            if not self.waiting_calls:
                raise UsageError("No tool call is waiting for a result.", "Send a message instead.")
            if len(results) != len(self.waiting_calls):
                cause = f"The last reply's calls: {len(self.waiting_calls)}. Results for them: {len(results)}."
                raise UsageError(cause, "Give one result for each call, in their order.")
            pairs = enumerate(zip(self.waiting_calls, results, strict=True))
            added = [result_message(call, number, _as_text(result)) for number, (call, result) in pairs]
            return self._go_on(added, on_text, **options)

    def _go_on(
        self, added: list[Message], on_text: OnText, *, schema: Any = None, on_thinking: OnText = None,
        longest: int = 256, **options: Any,
    ) -> ChatReply:  # fmt: skip
        for name, callback in {"on_text": on_text, "on_thinking": on_thinking}.items():
            require_type(name, callback, Callable | None, "a function that takes each piece of text")
        model, regions = self._model, self._regions
        history = History([*self.messages, *added], self._rendered, model.manifest.limits.context)
        if schema is not None or (model.dialect.thinking_markers and self._thinking is not False):
            longest = _LONGEST_OPEN_ENDED
        limit = chosen_options(options).get("max_new_tokens", longest)
        reserve = max(1, min(limit, model.manifest.limits.context // 4))  # a longer reply makes room as it goes
        history.make_room(reserve)
        before = model.prompter.spelt(history.inputs, -_PROMPT_END)
        if schema is not None:
            regions = regions_of(model.dialect, has_tools=False, is_verbatim=True)
            options |= self._held_to(schema, before, options)

        def shorter(generated: int) -> Inputs | None:
            return history.inputs if history.make_room(generated + reserve) else None

        live = ReplyReader(regions, before, on_text, on_thinking)
        on_piece = live.add if on_text or on_thinking else None
        raw = model.reply(history.inputs, on_piece, reuse=True, longest=longest, shorter=shorter, **options)
        live.close()
        whole = ReplyReader(regions, before, None, None).read(raw.text)  # a callback may have broken the other off
        markers = model.dialect.thinking_markers
        if raw.finish_reason == "stop" and whole.thinking and markers and markers["close"] not in raw.text:
            whole = ReplyReader(regions, "", on_text, None).read(whole.thinking)  # it answered without closing that
        written = whole.calls(model.dialect, self._tools, is_whole=raw.finish_reason == "stop")
        calls = [call for region in written for call in region.calls]
        if whole.text or written:
            self.messages = [*history.messages, self._remembered(raw.text, whole, written)]
            self.waiting_calls = calls
        return ChatReply(
            **vars(dataclasses.replace(raw, text=whole.text)),
            thinking=whole.thinking,
            tool_calls=copy.deepcopy(calls),
            malformed_calls=malformed(written),
            trimmed_turns=history.dropped if whole.text or written else 0,
        )

    def _rendered(self, messages: list[Message]) -> Inputs:
        with quiet():
            return self._model.prompter.chat(messages, tools=self._tools, thinking=self._thinking)

    def _held_to(self, schema: Any, before: str, options: dict[str, Any]) -> dict[str, Any]:
        """The generation options that make a reply fit `schema`."""
        from etkit.runtime import schemas

        model = self._model
        if options.get("stop_strings") or options.get("stopping_criteria"):
            raise UsageError("A reply that is stopped early wouldn't fit its schema.", "Leave out the stops.")
        markers = model.dialect.thinking_markers if self._thinking is not False else None
        grammar = schemas.grammar_of(schema, model.tokenizer)
        constraint = schemas.Constraint(model.vocabulary, grammar, model.tokenizer, markers, before)
        return {
            "logits_processor": [*as_list(options.get("logits_processor")), constraint],
            "stopping_criteria": [constraint.is_finished],
            "stop_texts": [],
        }

    def _remembered(self, raw: str, reply: ReplyReader, written: list[WrittenCall]) -> Message:
        """Thinking and calls go into fields of their own where the template has those, and else stay as written."""
        dialect, extra = self._model.dialect, dict[str, Any]()
        apart = [region for region in written if region.calls and dialect.sample_call]
        if apart:
            extra |= call_fields([call for region in apart for call in region.calls])
        if reply.thinking and dialect.writes_thinking:
            extra[THINKING] = reply.thinking
        if THINKING in extra or (not reply.thinking and len(apart) == len(written)):
            said = "\n".join(filter(None, [reply.text, *(region.text for region in written if region not in apart)]))
        else:
            said = raw
            for region in apart:
                said = said.replace(region.text, "", 1).rstrip()
        if self._model.prompter.has_template:  # which writes the space before a reply by itself
            said = said.lstrip(" ") or said
        return Message("assistant", said, extra=extra)


def _as_text(result: Any) -> str:
    try:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"A tool's result is not JSON: {first_line(error)}.", "Pass it as a text.") from error
