"""The prompts that a bundle is checked on. Calibration sees none of them."""

import itertools
from dataclasses import dataclass

import torch

from etkit.inputs import synthetic
from etkit.inputs.messages import Inputs, Message
from etkit.inputs.prompts import Prompter
from etkit.spec.manifest import Manifest
from etkit.spec.tasks import Limits

_QUESTION = "Why is the sky blue in the day and red at sunset?"
_TOOL_REQUEST = (
    'You can call set_alarm(time, label). Answer with JSON like {"name": ..., "arguments": {...}} only.\n'
    "Wake me at 6:40 for the ferry."
)
_TOOL_CALL = '{"name": "set_alarm", "arguments": {"time": "06:40", "label": "ferry"}}'
STORY = (
    "The lighthouse keeper kept two logs. The first was for the authority, and held the weather, the oil used and the "
    "ships sighted. The second was his own. In it he wrote down what the sea had left on the rocks each morning: a "
    "crate of lemons, half an oar, once a piano stool. When the light was automated in 1974, the first log went to an "
    "archive and the second to his daughter, who read it aloud to her class every spring. "
)
_SHORT_LIMIT = 1536  # positions; only `etkit verify` goes past a longer window than this


@dataclass
class Case:
    name: str
    inputs: Inputs
    steps: int
    forced: list[int] | None = None  # the continuation to score; without one, the bundle's own greedy reply is
    exact_steps: int = 0  # how many of its steps an export also follows inside the graph and the file


def standard_cases(prompter: Prompter, manifest: Manifest, steps: int, short: bool) -> list[Case]:
    limits, start = manifest.limits, prompter.raw("A")["input_ids"][0].tolist()
    long = _long_prompt(prompter, limits, start, steps, short)
    cases = [
        Case("chat", prompter.chat([Message("user", _QUESTION)]), steps, exact_steps=2),
        Case("tool call", prompter.chat([Message("user", _TOOL_REQUEST)]), 32, _ids(prompter, _TOOL_CALL)),
        Case("long prompt", long, steps, _ids(prompter, STORY), exact_steps=steps if limits.recompute_after else 2),
    ]
    if not short:
        cases.append(Case("one token", {"input_ids": torch.tensor([start[:1]])}, steps))
    for medium, count in itertools.product(manifest.media, [1] if short else [1, 2]):
        if count * medium.tokens_per_unit < limits.context:
            files = prompter.read_as(medium, [synthetic.sample(medium, 100 + n, 0.3) for n in range(count)])
            inputs = prompter.chat([Message("user", "Describe this in detail.", files)], one_unit=True)
            cases.append(Case(f"{medium.modality} x{count}", inputs, steps, exact_steps=2))
    return [case for case in cases if case.inputs["input_ids"].shape[1] < limits.context]


def _ids(prompter: Prompter, text: str) -> list[int]:
    return prompter.tokenizer.encode(text, add_special_tokens=False)


def _long_prompt(prompter: Prompter, limits: Limits, start: list[int], steps: int, short: bool) -> Inputs:
    """Long enough for several chunks, a turn of the ring, and LongRoPE's switch in the middle of the continuation."""
    reach = max(limits.max_input_length + 8, (limits.ring_slots or 0) + 8, (limits.recompute_after or 0) - steps // 2)
    length = max(len(start), min(reach, limits.context - steps, _SHORT_LIMIT if short else reach))
    ids, number = start[:-1], 0
    while len(ids) < length:
        number += 1
        ids += _ids(prompter, f"Entry {number}. {STORY}"[: 60 + 97 * number % 400] + "\n")
    return {"input_ids": torch.tensor([ids[:length]])}
