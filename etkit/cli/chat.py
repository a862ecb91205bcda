"""`etkit chat`."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from etkit.cli import run
from etkit.cli.output import json_text, note, say
from etkit.cli.replies import CUT_SHORT, Streams, end_reply
from etkit.errors import UsageError, suggest

_HELP = """\
Type a message. A pasted block is one message, and Alt-Enter starts a new line. Ctrl-C stops a reply.
/image FILE, /audio FILE, /video FILE, /text WORDS   go before the next message, in their order
/detail low, /detail high                            holds for later pictures
/result TEXT                                         answers the next of the model's calls
/system TEXT                                         replaces the system message; without a text, removes it
/reset                                               starts again
/quit, Ctrl-D                                        ends"""
_LONGEST = 512


def chat(
    bundle: run.Bundle,
    system: run.System = None,
    tools: run.Tools = None,
    thinking: run.Thinking = None,
    schema: run.Schema = None,
    detail: run.Detail = "high",
    max_new_tokens: run.MaxNewTokens = None,
    temperature: run.Temperature = None,
    top_k: run.TopK = None,
    top_p: run.TopP = None,
    repetition_penalty: run.RepetitionPenalty = None,
    seed: run.Seed = None,
    as_json: Annotated[bool, Option("--json", help="Print each reply as a line of JSON.")] = False,
) -> None:
    """Talk with a bundle. Ctrl-C stops a reply and keeps the conversation."""
    run.checked_manifest(bundle, "chat")
    tool_list, options = run.read_tools(tools), run.read_schema(schema)
    model = run.load_bundle(bundle)
    if schema:
        from etkit.runtime.schemas import grammar_of

        grammar_of(options["schema"], model.tokenizer)
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
    options |= run.sampling(seed, **given) | {"max_new_tokens": max_new_tokens, "longest": _LONGEST}
    session, read = _Session(model, model.chat(system, tool_list, thinking), detail, options, as_json), _line_reader()
    note("Type a message, or /help.")
    while (entry := _next_entry(read)) not in (None, "/quit"):
        try:
            session.take(entry or "")
        except UsageError as error:
            note(f"Error: {error}")
        except KeyboardInterrupt:
            note(CUT_SHORT["interrupted"])
    if entry is None and session.unanswered():
        raise UsageError(f"{session.unanswered()} So the model saw none.", "Give one /result for each call.")


class _Session:
    def __init__(self, model: Any, conversation: Any, detail: str, options: dict[str, Any], as_json: bool) -> None:
        self._model, self._chat = model, conversation
        self._detail, self._options, self._as_json = detail, options, as_json
        self._parts: list[Any] = []  # that go before the next message
        self._results: list[str] = []
        self._commands: dict[str, Callable[[str], None]] = {
            **{f"/{kind}": functools.partial(self._attach, kind) for kind in ("image", "audio", "video")},
            "/text": lambda words: self._parts.append(words),
            "/detail": self._set_detail,
            "/result": self._answer,
            "/system": self._chat.set_system,
            "/reset": self._reset,
            "/help": lambda _: note(_HELP),
        }

    def take(self, entry: str) -> None:
        command, rest = [*entry.split(maxsplit=1), "", ""][:2]
        if command in self._commands:
            self._commands[command](rest)
        elif re.fullmatch(r"/[a-z]+", entry):
            raise UsageError(f"There is no command {entry}.", suggest(entry, [*self._commands, "/quit"]))
        elif entry:
            if self._results:
                raise UsageError(f"{self.unanswered()} The message was not sent.", "Type /result TEXT, or /reset.")
            parts, self._parts = [*self._parts, entry], []
            self._show(functools.partial(self._chat.send, parts, detail=self._detail))

    def unanswered(self) -> str:
        """If only some of the calls have their result."""
        given, calls = len(self._results), len(self._chat.waiting_calls)
        return f"Only {given} of {calls} calls have a result." if given else ""

    def _show(self, send: Callable[..., Any]) -> None:
        reply = send(**self._options, **Streams().callbacks(self._as_json))
        if self._as_json:
            say(json_text(dataclasses.asdict(reply), indent=None))
        else:
            end_reply(reply)
            if reply.tool_calls:
                note("Answer each call with /result TEXT.")

    def _attach(self, kind: str, file: str) -> None:
        if not file:
            raise UsageError(f"/{kind} has no file.", f"Type /{kind} FILE.")
        [attachment] = self._model.prompter.reader.read([(kind, file.strip("\"'"))], self._detail)
        self._parts.append({"type": kind, kind: attachment})

    def _set_detail(self, detail: str) -> None:
        if detail not in ("low", "high"):
            raise UsageError(f"There is no detail '{detail}'.", "Type /detail low or /detail high.")
        self._detail = detail

    def _answer(self, result: str) -> None:
        self._results.append(result)
        if len(self._results) >= len(self._chat.waiting_calls):
            results, self._results = self._results, []
            self._show(functools.partial(self._chat.send_tool_results, results))
        else:
            note(self.unanswered())

    def _reset(self, rest: str) -> None:
        self._chat.reset()
        self._parts, self._results = [], []


def _line_reader() -> Callable[[], str]:
    """In a terminal: with editing, and a history that is kept in memory only."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return input
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr)).prompt


def _next_entry(read: Callable[[], str]) -> str | None:
    try:
        entry = read().removeprefix("\N{BYTE ORDER MARK}")
    except EOFError:
        return None
    except KeyboardInterrupt:
        note("/quit or Ctrl-D ends the chat.")
        return ""
    return entry.strip("\n").rstrip() if "\n" in entry.strip() else entry.strip()  # a block keeps its indent
