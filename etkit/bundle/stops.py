"""What ends a reply."""

from typing import Any

from etkit.bundle.pieces import HISTORY, REPLY, TEXT
from etkit.errors import UsageError
from etkit.inputs.messages import Message, as_list
from etkit.inputs.prompts import Prompter

Stops = tuple[dict[int, str], list[str]]


def stops(settings: Any, prompter: Prompter) -> Stops:
    """The tokens and the texts that end a reply: those of the generation settings, and the template's end of turn."""
    tokenizer, ids, texts = prompter.tokenizer, as_list(settings.eos_token_id), as_list(settings.stop_strings)
    ending = _end_of_turn(prompter)
    added = tokenizer.get_added_vocab() if ending else {}
    if markers := [name for name in added if name.strip() and name in ending]:
        ids.append(added[min(markers, key=lambda name: (ending.index(name), -len(name)))])
    elif ending:
        texts.append(ending)

    def name_of(token: int) -> str:
        return tokenizer.convert_ids_to_tokens(token) or "" if token < len(tokenizer) else ""

    return {token: name_of(token) for token in ids}, texts


def _end_of_turn(prompter: Prompter) -> str:
    """What follows a reply. Where the last turn has nothing, that is what starts the next."""
    if not prompter.has_template or prompter.adapter.ends_turns_with_eos:
        return ""
    for messages in (HISTORY, [*HISTORY, Message("user", TEXT)]):
        try:
            ids = prompter.chat(messages, reply=False)["input_ids"][0]
        except UsageError:
            continue
        after = prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False).partition(REPLY)[2]
        if ending := after.partition(TEXT)[0].rstrip():
            return ending
    return ""
