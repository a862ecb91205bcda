"""A developer's own conversations as cases, and where the bundle's reply to each parts from the original's."""

from pathlib import Path
from typing import Any, TypedDict

import torch

from etkit.errors import UsageError, suggest
from etkit.inputs.messages import Inputs
from etkit.inputs.records import FORM, numbered_records, record_inputs
from etkit.inputs.tools import tool_schemas
from etkit.runtime.model import Model
from etkit.spec.manifest import Manifest
from etkit.verification.cases import Case
from etkit.verification.compare import Result, followed_by

_ROLES = {"system", "user", "assistant", "tool"}
_SHOWN = 32  # tokens of the original's own reply: each one reads all of its weights


class Replies(TypedDict):
    same: str  # the start that both have
    bundle: str | None  # how each goes on; None if they never part
    original: str | None


def own_cases(path: Path, model: Model, steps: int) -> list[Case]:
    def prompt(record: Any, folder: Path) -> Inputs:
        if "messages" in record and record["messages"][-1]["role"] == "assistant":
            record["messages"].pop()
        for role in {turn["role"] for turn in record.get("messages", ())} - _ROLES:
            if role not in model.prompter.template_source:
                raise UsageError(f"The chat template doesn't know the role '{role}'.", suggest(role, _ROLES))
        inputs = record_inputs(record, folder, model.prompter)
        if tool_schemas(record.get("tools")):
            model.dialect.require_tools()
        model.dialect.require_thinking(record.get("thinking"))
        model.prompter.reader.require_room(inputs["input_ids"].shape[1])
        model.prompter.prompt(inputs)
        return inputs

    cases = [Case(f"line {number}", inputs, steps) for number, inputs in numbered_records(path, prompt, FORM)]
    if not cases:
        raise UsageError(f"{path} is empty.", FORM)
    return cases


def replies(result: Result, reference: Any, tokenizer: Any, manifest: Manifest) -> Replies:
    def spelt(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    ours, agreed = result.run.tokens, [*result.errors.same_top, False].index(False)
    if agreed == len(ours):
        return Replies(same=spelt(ours), bundle=None, original=None)
    theirs = [*ours[:agreed], result.reference_tokens[agreed]]
    room = min(_SHOWN - 1, manifest.limits.context - result.prompt_tokens - len(theirs))
    if room > 0 and theirs[-1] not in manifest.stop_tokens:
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "stop_strings": None}
        with torch.inference_mode():
            sequence = reference.generate(
                **followed_by(result.run.case.inputs, theirs),
                **greedy,
                max_new_tokens=room,
                eos_token_id=list(manifest.stop_tokens) or None,
            )
        theirs = sequence[0, result.prompt_tokens :].tolist()
    same = spelt(ours[:agreed]).rstrip("\N{REPLACEMENT CHARACTER}")
    return Replies(same=same, bundle=spelt(ours)[len(same) :], original=spelt(theirs)[len(same) :])
