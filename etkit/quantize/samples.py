"""The calibration samples: etkit's own text with synthetic media, or the user's file."""

import datetime
import itertools
import math
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from etkit.errors import UsageError
from etkit.graph.evaluate import as_function
from etkit.graph.ir import Graph
from etkit.inputs import dates, synthetic
from etkit.inputs.messages import Inputs, Message, Source
from etkit.inputs.prompts import Prompter
from etkit.inputs.records import FORM, record_inputs, records_in
from etkit.inputs.stitching import Stitcher
from etkit.spec.media import Medium
from etkit.text import blocks, open_text

T = TypeVar("T")

LENGTH = 512  # positions of one sample, beside one unit of media
_MEDIA_POSITIONS = 750  # of the built-in samples
_BLOCK_CHARACTERS = 1600
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_FEWEST_POSITIONS = 256
_ENOUGH_PHRASES = 6000  # different runs of three tokens: nearly as many as the built-in samples have
_CLOCK = dates.stopped_clock(datetime.datetime(2026, 3, 17, 9, 30))  # the file must not depend on the day of export
_MEDIA_QUESTIONS = [
    "Describe this briefly.",
    "What stands out here?",
    "Write down any words in this.",
    "Is a person present?",
]
_MEDIA_ANSWERS = [
    "There is an uneven background, and a few clear forms stand in front of it.",
    "The contrast between the calm parts and the busy ones stands out most.",
    "I can make out only a few short words, and I can't be sure of them.",
    "No, there doesn't seem to be anyone. It is mostly texture and noise.",
]


def read_samples(file: str | None, prompter: Prompter, length: int, budget: int) -> list[Inputs]:
    """Samples of at most `length` positions, until they have `budget` together."""
    samples, total = [], 0
    for inputs in _built_in(prompter) if file is None else _from_file(Path(file).expanduser(), prompter):
        for part in _parts(inputs, prompter, length):
            samples.append(part)
            total += part["input_ids"].shape[1]
        if total >= budget:
            break
    if file is None:
        return samples
    require_enough(file, total, length)
    more = (part for inputs in _built_in_chats(prompter) for part in _parts(inputs, prompter, length))
    return topped_up(samples, more, lambda inputs: inputs["input_ids"])


def require_enough(file: str, tokens: int, length: int = LENGTH, wanted: str = "a few thousand words") -> None:
    if tokens < min(_FEWEST_POSITIONS, length):
        raise UsageError(
            f"{file} has {tokens} tokens, too few to calibrate on.", f"Give {wanted}, or leave out --calibration."
        )


def topped_up(own: list[T], built_in: Iterable[T], ids_of: Callable[[T], Tensor]) -> list[T]:
    """The user's samples, and as many others as make them varied: few or repeated ones calibrate worse than none."""

    def phrases(sample: T) -> set[tuple[int, ...]]:
        ids = ids_of(sample).flatten().tolist()
        return set(zip(ids, ids[1:], ids[2:], strict=False))

    samples, seen = list(own), set().union(*map(phrases, own))
    for sample in built_in:
        if len(seen) >= _ENOUGH_PHRASES:
            break
        samples.append(sample)
        seen |= phrases(sample)
    return samples


def decoder_inputs(inputs: Inputs, prompter: Prompter, graphs: Mapping[str, Graph], length: int) -> Iterator[Tensor]:
    """A sample as the decoder takes it, with its media through the float encoders."""
    if not prompter.media:
        yield inputs["input_ids"]
        return
    prompt = prompter.prompt(inputs)
    stitcher = Stitcher(prompt, {name: as_function(graph) for name, graph in graphs.items()}, prompter.media)
    with torch.inference_mode():
        yield from map(stitcher.embed, prompt.chunks(0, length))


def units(samples: Sequence[Inputs], prompter: Prompter, medium: Medium) -> list[Tensor]:
    """An encoder's inputs in `samples`; or, if they have none, in the built-in ones."""

    def within(samples: Iterable[Inputs]) -> list[Tensor]:
        return [unit.data for inputs in samples for unit in prompter.prompt(inputs).units if unit.medium is medium]

    return within(samples) or within(_built_in_media(prompter, medium))


def synthetic_unit(prompter: Prompter, medium: Medium) -> Tensor:
    return prompter.prompt(next(_built_in_media(prompter, medium))).units[0].data


def _parts(inputs: Inputs, prompter: Prompter, length: int) -> Iterator[Inputs]:
    if any(name in inputs for medium in prompter.media for name in medium.placeholders):
        yield inputs
    else:
        yield from ({"input_ids": ids} for ids in inputs["input_ids"].split(length, dim=1) if ids.shape[1] > 1)


def built_in_texts() -> list[list[str]]:
    """Each built-in sample's turns."""
    samples = tomllib.loads(Path(__file__).with_name("calibration.toml").read_text(encoding="utf-8"))["samples"]
    return [list(map(str.strip, sample["turns"])) for sample in samples]


def _built_in(prompter: Prompter) -> Iterator[Inputs]:
    for medium in prompter.media:
        yield from _built_in_media(prompter, medium)
    yield from _built_in_chats(prompter)


def _built_in_chats(prompter: Prompter) -> Iterator[Inputs]:
    for texts in built_in_texts():
        if len(texts) > 1 and prompter.has_template:
            turns = [Message(role, text) for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]
            yield prompter.chat(turns, reply=False, clock=_CLOCK)
        else:
            yield prompter.raw("\n\n".join(texts))


def _built_in_media(prompter: Prompter, medium: Medium) -> Iterator[Inputs]:
    for seed in range(min(12, math.ceil(_MEDIA_POSITIONS / medium.tokens_per_unit))):
        sources: list[Source] = [synthetic.sample(medium, medium.modality, seed), ("text", _MEDIA_QUESTIONS[seed % 4])]
        turns = [prompter.message(sources, "low"), Message("assistant", _MEDIA_ANSWERS[seed % 4])]
        yield prompter.chat(turns, reply=False, clock=_CLOCK)


def _from_file(path: Path, prompter: Prompter) -> Iterator[Inputs]:
    if path.suffix.lower() in _JSON_LINES:
        yield from records_in(path, lambda record, folder: record_inputs(record, folder, prompter, _CLOCK), FORM)
        return
    with open_text(path) as file:
        yield from (prompter.raw(block.strip()) for block in blocks(file, _BLOCK_CHARACTERS) if block.strip())


def texts_in(name: str) -> Iterator[str]:
    """A file's lines, or the `text` of each of its records."""
    path = Path(name).expanduser()
    if path.suffix.lower() in _JSON_LINES:
        yield from records_in(path, lambda record, _: record["text"].strip(), 'Write {"text": ...} on each line.')
        return
    with open_text(path) as file:
        yield from filter(None, map(str.strip, file))
