"""Get a model's graphs ready for quantization, and calibrate its int4 layers."""

from pathlib import Path

import torch
from torch import Tensor

from etkit.families.base import Family
from etkit.graph.ir import Graph
from etkit.graph.methods import Methods, trace_decoder
from etkit.progress import stage
from etkit.quantize import samples
from etkit.quantize.layerwise import Calibration
from etkit.quantize.outliers import find_outliers, isolate_outliers
from etkit.quantize.plan import Plan
from etkit.quantize.vocabulary import divide_tables
from etkit.runtime.prompts import Prompter

_POSITIONS = 12288
_PROBE_POSITIONS = 48
# Up to this many int4 weights the float model runs alongside, which doubles the time. Wider layers than such
# models have would also need more samples than there are, to fit a correction to.
_SMALL_MODEL = 700_000_000
_OPENINGS, _OPENING_LENGTH = 64, 8


class Quantization:
    """Making one rewrites the decoder's graphs and settles the plan. It reads each weight once at most."""

    def __init__(self, family: Family, methods: Methods, prompter: Prompter, scratch: Path) -> None:
        self._family, self._methods, self._prompter = family, methods, prompter
        self._outliers = {}
        if family.recipe.quantize != "none" or family.recipe.rules:
            probe = prompter.raw(samples.built_in_texts()[0][0][:400])["input_ids"]
            with stage("Looking for outlier channels"):
                self._outliers = find_outliers(family.model, probe[:, : min(_PROBE_POSITIONS, methods.limits.context)])
        for graph in methods.decoder.values():
            self._rewrite(graph)
        self.plan = Plan(family.recipe, methods.decoder.values(), methods.encoder.values(), scratch)

    def _rewrite(self, graph: Graph) -> None:
        if self._family.recipe.quantize == "int4":
            divide_tables(graph)
        isolate_outliers(graph, self._outliers)

    def calibrate(self) -> None:
        recipe, methods = self._family.recipe, self._methods
        if self.plan.bits != 4:
            recipe.set_aside("calibration", "only int4 is calibrated")
        if self.plan.bits != 4 or recipe.calibration == "none":
            return
        length = min(
            samples.LENGTH + (methods.media.tokens_per_unit if methods.media else 0), methods.limits.stock_context
        )
        chosen = samples.read_samples(recipe.calibration, self._prompter, length, _POSITIONS)
        for graph in methods.encoder.values():
            if (calibration := Calibration(graph, self.plan)).weights:
                _run(calibration, "the encoder", [[unit] for unit in samples.units(chosen, self._prompter)])
        with stage("Preparing the calibration samples", len(chosen)) as advance:
            graph = trace_decoder(self._family, length, length, all_positions=True)
            inputs: list[Tensor] = []
            self._rewrite(graph)
            for sample in chosen:
                inputs += samples.decoder_inputs(sample, self._prompter, methods.graphs, length)
                advance(1)
        inputs += _openings([sample for sample in inputs if sample.shape[1] > 2 * _OPENING_LENGTH])
        calls = [[sample, torch.arange(sample.shape[1])] for sample in inputs]
        _run(Calibration(graph, self.plan), f"on {sum(sample.shape[1] for sample in inputs):,} positions", calls)


def _run(calibration: Calibration, what: str, calls: list[list[Tensor]]) -> None:
    with stage(f"Calibrating {what}", calibration.weights) as advance:
        calibration.run(calls, calibration.weights <= _SMALL_MODEL, advance)


def _openings(inputs: list[Tensor]) -> list[Tensor]:
    """Short runs from within the samples.

    A sequence's first position has activations like no other, and all later ones attend to it. One first position
    for each sample is too few to get it right.
    """
    starts = ((inputs[n % len(inputs)], n * 37) for n in range(_OPENINGS if inputs else 0))
    runs = (sample.narrow(1, 1 + at % (sample.shape[1] - _OPENING_LENGTH), _OPENING_LENGTH) for sample, at in starts)
    return list(runs)
