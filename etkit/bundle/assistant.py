"""The pieces for tools and thinking. What doesn't give the template's own prompts is left out."""

import json

from etkit.bundle import calling
from etkit.bundle.pieces import REPLY, SYSTEM, TEXT, Cutter
from etkit.errors import UsageError
from etkit.inputs import dates
from etkit.inputs.dialect import ARGUMENT, QUESTION, Dialect, SampleCall, call_fields, result_message
from etkit.inputs.messages import Message
from etkit.inputs.prompts import Prompter
from etkit.progress import notice
from etkit.spec.device import Listing, PromptPieces, Thinking, Tools, Turns

NO_TOOL_PIECES = (
    "The chat template writes tools or their results in a way that fixed pieces can't give. "
    "For tools, an app has to render chat_template.jinja itself."
)
_RESULTS = ["Firstresult", "Secondresult"]
_OTHER_RESULTS = ['{"a": "né\\n", "b": [1, 2]}', "Two\nlines", "3"]


def add_pieces(pieces: PromptPieces, prompter: Prompter, dialect: Dialect) -> None:
    if "first" not in pieces["turns"]:
        return
    tooling = _Tooling(prompter, dialect)
    tools = tooling.described()
    if tools:
        pieces["tools"] = tools
        pieces["turns"] |= tooling.turns(tools["listing"], None)
    if not (dialect.thinking_markers or dialect.has_switch):
        return
    thinking = pieces["thinking"] = Thinking(markers=dialect.thinking_markers, is_kept=dialect.keeps_thinking)

    def differing(choice: bool) -> Turns:
        turns = Cutter(prompter, choice).turns() | (tooling.turns(tools["listing"], choice) if tools else {})
        usual = pieces["turns"]
        return {form: turns.get(form, {}) for form in usual | turns if turns.get(form) != usual.get(form)}

    if dialect.has_switch:
        thinking["on"], thinking["off"] = differing(True), differing(False)


class _Tooling:
    def __init__(self, prompter: Prompter, dialect: Dialect) -> None:
        self._prompter, self._dialect = prompter, dialect

    def described(self) -> Tools | None:
        try:
            calls = calling.call_markers(self._dialect)
        except UsageError:  # the model takes none
            return None
        try:
            prompt = self._prompt([Message("system", SYSTEM), QUESTION], calling.SAMPLE_TOOLS)
            listing = calling.listing_in(prompt, SYSTEM)
            for is_escaped in (False, True):
                if listing and self._gives_the_templates(listing, is_escaped):
                    return Tools(listing=listing, calls=calls, escapes_results=is_escaped)
        except UsageError:
            pass
        notice(NO_TOOL_PIECES)
        return None

    def turns(self, listing: Listing, thinking: bool | None) -> Turns:
        after = self._after_call(SampleCall(), _RESULTS, thinking)
        before, _, rest = after.partition(_RESULTS[0])
        between, _, end = rest.partition(_RESULTS[1])
        results = {"before_results": before, "between_results": between, "after_results": end}
        return Cutter(self._prompter, thinking, listing).turns() | {"results": results}

    def _gives_the_templates(self, listing: Listing, is_escaped: bool) -> bool:
        """With other tools, another call and other results than those that the pieces were cut around."""
        turns = self.turns(listing, None)
        values = {"before_system": "Be brief.", "before_tools": calling.listed(calling.OTHER_TOOLS, listing)}
        values["before_text"] = TEXT
        forms = {"first_with_tools": [], "first_with_system_and_tools": [Message("system", values["before_system"])]}
        for form, before in forms.items():
            built = "".join(piece + values.get(name, "") for name, piece in turns.get(form, {}).items())
            if dates.filled(built, dates.SAMPLE_DAYS[0]) != self._prompt([*before, QUESTION], calling.OTHER_TOOLS):
                return False
        before_results, between, end = turns["results"].values()
        texts = [json.dumps(text, ensure_ascii=False)[1:-1] if is_escaped else text for text in _OTHER_RESULTS]
        return before_results + between.join(texts) + end == self._after_call(SampleCall("other"), _OTHER_RESULTS, None)

    def _after_call(self, sample: SampleCall, results: list[str], thinking: bool | None) -> str:
        """From the token that ends a reply with a call, to the start of the next reply."""
        is_apart = self._dialect.sample_call is not None
        reply = Message("assistant", "", extra=call_fields([sample.call])) if is_apart else Message("assistant", REPLY)
        messages = [QUESTION, reply, *(result_message(sample.call, 0, text) for text in results)]
        text = self._prompt(messages, [sample.tool], thinking)
        return text[self._dialect.end_of_turn(text, text.index(ARGUMENT if is_apart else REPLY)) :]

    def _prompt(self, messages: list[Message], tools: list[dict], thinking: bool | None = None) -> str:
        inputs = self._prompter.chat(messages, tools=tools, thinking=thinking, clock=dates.SAMPLE_CLOCK)
        return self._prompter.spelt(inputs)
