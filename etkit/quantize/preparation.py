"""Get a model's graphs ready for quantization, and calibrate its int4 layers."""

from pathlib import Path

import torch
from torch import Tensor

from etkit.capture.families.base import Family
from etkit.capture.methods import Methods, trace_decoder
from etkit.graph import ops
from etkit.graph.evaluate import run
from etkit.graph.ir import Graph
from etkit.inputs.prompts import Prompter
from etkit.progress import stage
from etkit.quantize import samples
from etkit.quantize.layerwise import Calibration
from etkit.quantize.plan import Plan, chosen_schemes
from etkit.quantize.ranges import half_precision
from etkit.quantize.rotate import rotate
from etkit.quantize.schemes import FLOAT
from etkit.quantize.sensitivity import sensitive_modules
from etkit.quantize.survey import Survey, survey
from etkit.quantize.vocabulary import divide_tables

_POSITIONS = 12288
_SURVEYED_TEXTS, _SURVEYED_LENGTH = 4, 48
# Up to this many int4 weights the float model runs alongside, which doubles the time. Wider layers than such
# models have would also need more samples than there are, to fit a correction to.
_SMALL_MODEL = 700_000_000
_OPENINGS, _OPENING_LENGTH = 64, 8


class Quantization:
    """Making one rewrites the graphs and settles the plan."""

    def __init__(self, family: Family, methods: Methods, prompter: Prompter, scratch: Path) -> None:
        self._family, self._methods, self._prompter = family, methods, prompter
        recipe, decoders, encoders = family.recipe, [*methods.decoder.values()], [*methods.encoders.values()]
        quantized = {key for key, scheme in chosen_schemes(recipe, decoders, encoders).items() if scheme != FLOAT}
        self._surveyed = Survey()
        sensitive: set[str] = set()
        if quantized:
            with stage("Rotating"):
                self._survey(quantized)
                sensitive = sensitive_modules(methods.stateful, self._surveyed.inputs)
                for graph in decoders:
                    self._rewrite(graph)
                for graph in encoders:
                    self._rotate(graph)
        self.plan = Plan(recipe, decoders, encoders, scratch, sensitive)
        if recipe.quantize != "none":
            attentions = [node for node in methods.stateful.nodes if node.op is ops.attend]
            scores = dict(zip(attentions, self._surveyed.scores, strict=False))
            self.plan.half_caches, self.plan.half_attention = half_precision(methods.stateful, scores)

    def _survey(self, quantized: set[str]) -> None:
        methods, limits = self._methods, self._methods.limits
        length, size = min(_SURVEYED_LENGTH, limits.stock_context), min(_SURVEYED_LENGTH // 2, limits.max_input_length)
        sequences = []
        for turns in samples.built_in_texts()[:_SURVEYED_TEXTS]:
            ids = self._prompter.raw(" ".join(turns)[:400])["input_ids"][:, :length]
            [inputs] = run(methods.decoder["token_embedding"], ids) if methods.media else [ids]
            sequences.append(list(zip(inputs.split(size, 1), torch.arange(ids.shape[1]).split(size), strict=True)))
        self._surveyed = survey(methods.stateful, sequences, quantized)
        for medium in methods.media:
            one_call = [samples.synthetic_unit(self._prompter, medium)]
            self._surveyed.inputs |= survey(methods.encoders[medium.method], [[one_call]], quantized).inputs

    def _rotate(self, graph: Graph) -> None:
        rotate(graph, self._surveyed.inputs, turn_streams=self._family.recipe.calibration != "none")

    def _rewrite(self, graph: Graph) -> None:
        self._rotate(graph)
        if self._family.recipe.quantize == "int4":
            divide_tables(graph)

    def calibrate(self) -> None:
        recipe, methods = self._family.recipe, self._methods
        if self.plan.bits != 4:
            recipe.set_aside("calibration", "only int4 is calibrated")
        if self.plan.bits != 4 or recipe.calibration == "none":
            return
        largest_unit = max((medium.tokens_per_unit for medium in methods.media), default=0)
        length = min(samples.LENGTH + largest_unit, methods.limits.stock_context)
        chosen = samples.read_samples(recipe.calibration, self._prompter, length, _POSITIONS)
        for medium in methods.media:
            calibration = Calibration(methods.encoders[medium.method], self.plan)
            if calibration.weights:
                _run(calibration, "the encoder", [[unit] for unit in samples.units(chosen, self._prompter, medium)])
        with stage("Preparing the calibration samples", len(chosen)) as advance:
            graph = trace_decoder(self._family, length, length, all_positions=True)
            inputs: list[Tensor] = []
            self._rewrite(graph)
            for sample in chosen:
                inputs += samples.decoder_inputs(sample, self._prompter, methods.graphs, length)
                advance(1)
        calls = [[sample, torch.arange(sample.shape[1])] for sample in inputs]
        calls += _openings([sample for sample in inputs if sample.shape[1] > 2 * _OPENING_LENGTH])
        _run(Calibration(graph, self.plan), f"on {sum(len(position) for _, position in calls):,} positions", calls)


def _run(calibration: Calibration, what: str, calls: list[list[Tensor]]) -> None:
    if calibration.weights:
        with stage(f"Calibrating {what}", calibration.weights) as advance:
            calibration.run(calls, calibration.weights <= _SMALL_MODEL, advance)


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
