"""The prompts that a bundle is checked on. Calibration sees none of them."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from etkit import synthetic
from etkit.bundle.manifest import Manifest
from etkit.runtime.prompts import Inputs, Message, Prompter

_QUESTION = "Why is the sky blue in the day and red at sunset?"
_TOOL_REQUEST = (
    'You can call set_alarm(time, label). Answer with JSON like {"name": ..., "arguments": {...}} only.\n'
    "Wake me at 6:40 for the ferry."
)
_TOOL_CALL = '{"name": "set_alarm", "arguments": {"time": "06:40", "label": "ferry"}}'
_STORY = (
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
    limits, media = manifest.limits, manifest.media

    def ids(text: str) -> list[int]:
        return prompter.tokenizer.encode(text, add_special_tokens=False)

    start = prompter.raw("A")["input_ids"][0].tolist()
    # Long enough for several chunks, a turn of the ring, and LongRoPE's switch in the middle of the continuation.
    reach = max(limits.max_input_length + 8, (limits.ring_slots or 0) + 8, (limits.recompute_after or 0) - steps // 2)
    length = max(len(start), min(reach, limits.context - steps, _SHORT_LIMIT if short else reach))
    varied = (token for n in itertools.count(1) for token in ids(f"Entry {n}. {_STORY}"[: 60 + 97 * n % 400] + "\n"))
    long = [*start[:-1], *itertools.islice(varied, length - len(start) + 1)]
    cases = [
        Case("chat", prompter.chat([Message("user", _QUESTION)]), steps, exact_steps=2),
        Case("tool call", prompter.chat([Message("user", _TOOL_REQUEST)]), 32, ids(_TOOL_CALL)),
        Case(
            "long prompt",
            {"input_ids": torch.tensor([long])},
            steps,
            ids(_STORY),
            steps if limits.recompute_after else 2,
        ),
    ]
    if not short:
        cases.append(Case("one token", {"input_ids": torch.tensor([start[:1]])}, steps))
    for count in () if media is None else (1,) if short else (1, 2):
        assert media is not None
        files: dict[str, Any] = {
            "audio" if media.audio else "images": [synthetic.sample(media, 100 + n, 0.3) for n in range(count)]
        }
        if count * media.tokens_per_unit < limits.context:
            message = Message("user", "Describe this in detail.", prompter.read(**files))
            inputs = prompter.chat([message], **media.single_unit_options)
            cases.append(Case(f"{media.modality} x{count}", inputs, steps, exact_steps=2))
    return [case for case in cases if case.inputs["input_ids"].shape[1] < limits.context]
