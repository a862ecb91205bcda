"""Calibrate a decoder's int4 layers."""

from torch import Tensor

from etkit.families.base import Family
from etkit.graph.methods import Methods, trace_decoder
from etkit.progress import stage
from etkit.quantize import samples
from etkit.quantize.layerwise import Calibration
from etkit.quantize.plan import Plan
from etkit.quantize.vocabulary import divide_tables
from etkit.runtime.prompts import Prompter

_POSITIONS = 12288
# Up to this many int4 weights the float model runs alongside, which doubles the time. Wider layers than such
# models have would also need more samples than there are, to fit a correction to.
_SMALL_MODEL = 700_000_000
_OPENINGS, _OPENING_LENGTH = 64, 8


def calibrate_decoder(family: Family, methods: Methods, prompter: Prompter, plan: Plan) -> None:
    length = min(samples.LENGTH + (methods.media.tokens_per_unit if methods.media else 0), methods.limits.stock_context)
    chosen = samples.read_samples(family.recipe.calibration, prompter, length, _POSITIONS)
    with stage("Preparing the calibration samples", len(chosen)) as advance:
        graph, inputs = trace_decoder(family, length, length, all_positions=True), []
        divide_tables(graph)
        for sample in chosen:
            inputs += samples.decoder_inputs(sample, prompter, methods.decoder | methods.encoder, length)
            advance(1)
    inputs += _openings([sample for sample in inputs if sample.shape[1] > 2 * _OPENING_LENGTH])
    calibration = Calibration(graph, plan)
    with stage(
        f"Calibrating on {sum(sample.shape[1] for sample in inputs):,} positions", calibration.weights
    ) as advance:
        calibration.run(inputs, calibration.weights <= _SMALL_MODEL, advance)


def _openings(inputs: list[Tensor]) -> list[Tensor]:
    """Short runs from within the samples.

    A sequence's first position has activations like no other, and all later ones attend to it. One first position
    for each sample is too few to get it right.
    """
    starts = ((inputs[n % len(inputs)], n * 37) for n in range(_OPENINGS if inputs else 0))
    runs = (sample.narrow(1, 1 + at % (sample.shape[1] - _OPENING_LENGTH), _OPENING_LENGTH) for sample, at in starts)
    return list(runs)
