"""The prompts that a bundle is checked on. Calibration sees none of them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from etkit.errors import TooLong
from etkit.inputs import synthetic
from etkit.inputs.messages import Detail, Inputs, Message, Source
from etkit.inputs.prompts import Prompter
from etkit.spec.manifest import Manifest
from etkit.spec.media import Medium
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
    for name, sources, detail in _media_turns(manifest.media, short):
        with contextlib.suppress(TooLong):
            turn = prompter.message([*sources, ("text", "Describe this in detail.")], detail)
            cases.append(Case(name, prompter.chat([turn]), steps, exact_steps=2))
    return [case for case in cases if case.inputs["input_ids"].shape[1] < limits.context]


def _media_turns(media: Sequence[Medium], short: bool) -> Iterator[tuple[str, list[Source], Detail]]:
    """Each encoder, at several sizes if it takes them; a video; and in `etkit verify` all encoders in one prompt."""
    for medium in media:
        kind, sample = medium.modality, functools.partial(synthetic.sample, medium, medium.modality)
        yield f"{kind} x1", [sample(100, 0.3)], "low"
        if medium.variable_axis is not None:
            yield f"{kind}, another size", [sample(101, 0.13)], "high"
        if medium.video:
            yield "video", [synthetic.sample(medium, "video", 100, 0.3)], "low"
        if not short:
            yield f"{kind} x2", [sample(100, 0.3), sample(101, 0.2)], "low"
        if not short and medium.variable_axis is not None:
            yield f"{kind}, largest", [sample(102, 1)], "high"
    if len(media) > 1 and not short:
        first, second = (functools.partial(synthetic.sample, medium, medium.modality) for medium in media)
        yield "mixed", [first(100, 0.2), ("text", "Then listen: "), second(100, 0.1), first(101, 0.2)], "low"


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
