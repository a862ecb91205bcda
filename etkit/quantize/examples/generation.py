"""A language model's examples: chats and prose, with media through its encoders."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from etkit.capture.families.base import Family
from etkit.capture.methods import Methods, trace_decoder
from etkit.graph import sweep
from etkit.graph.evaluate import run
from etkit.graph.ir import Graph
from etkit.inputs.messages import Inputs
from etkit.inputs.prompts import Prompter
from etkit.progress import stage
from etkit.quantize import samples
from etkit.quantize.examples.base import POSITIONS, Course, Examples
from etkit.spec.media import Medium

_SURVEYED_TEXTS, _SURVEYED_LENGTH = 4, 48
_OPENINGS, _OPENING_LENGTH = 64, 8


class Conversations(Examples):
    def __init__(self, family: Family, methods: Methods, prompter: Prompter) -> None:
        self._family, self._methods, self._prompter = family, methods, prompter

    def for_survey(self) -> dict[str, Sequence[Sequence[sweep.Inputs]]]:
        methods, limits = self._methods, self._methods.limits
        length, size = min(_SURVEYED_LENGTH, limits.stock_context), min(_SURVEYED_LENGTH // 2, limits.max_input_length)
        sequences = []
        for turns in samples.built_in_texts()[:_SURVEYED_TEXTS]:
            ids = self._prompter.raw(" ".join(turns)[:400])["input_ids"][:, :length]
            [inputs] = run(methods.decoder["token_embedding"], ids) if methods.media else [ids]
            sequences.append(list(zip(inputs.split(size, 1), torch.arange(ids.shape[1]).split(size), strict=True)))
        by_method: dict[str, Sequence[Sequence[sweep.Inputs]]] = {methods.main_name: sequences}
        for medium in methods.media:
            by_method[medium.method] = [[[samples.synthetic_unit(self._prompter, medium)]]]
        return by_method

    def courses(self, rewrite: Callable[[Graph], None]) -> Iterator[Course]:
        methods = self._methods
        largest_unit = max((medium.tokens_per_unit for medium in methods.media), default=0)
        length = min(samples.LENGTH + largest_unit, methods.limits.stock_context)
        chosen = samples.read_samples(self._family.recipe.calibration, self._prompter, length, POSITIONS)
        for medium in methods.media:
            yield Course(methods.encoders[medium.method], functools.partial(self._units, chosen, medium), "the encoder")
        graph = trace_decoder(self._family, length, length, most_kept=None)
        rewrite(graph)
        yield Course(graph, functools.partial(self._decoder_calls, chosen, length))

    def _units(self, chosen: Sequence[Inputs], medium: Medium) -> list[sweep.Inputs]:
        return [[unit] for unit in samples.units(chosen, self._prompter, medium)]

    def _decoder_calls(self, chosen: Sequence[Inputs], length: int) -> list[list[Tensor]]:
        inputs: list[Tensor] = []
        with stage("Preparing the calibration samples", len(chosen)) as advance:
            for sample in chosen:
                inputs += samples.decoder_inputs(sample, self._prompter, self._methods.graphs, length)
                advance(1)
        calls = [[sample, torch.arange(sample.shape[1])] for sample in inputs]
        return calls + _openings([sample for sample in inputs if sample.shape[1] > 2 * _OPENING_LENGTH])


def _openings(inputs: list[Tensor]) -> list[list[Tensor]]:
    """One call with many short runs from within the samples.

    A sequence's first position has activations like no other, and all later ones attend to it. One first position
    for each sample is too few to get it right.
    """
    if not inputs:
        return []
    runs = []
    for number in range(_OPENINGS):
        sample = inputs[number % len(inputs)]
        start = 1 + number * 37 % (sample.shape[1] - _OPENING_LENGTH)
        runs.append(sample.narrow(1, start, _OPENING_LENGTH))
    return [[torch.cat(runs, 1), torch.arange(_OPENING_LENGTH).repeat(_OPENINGS)]]
