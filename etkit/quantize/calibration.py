"""Calibrate a decoder's int4 layers, with as much work as its size allows."""

import os

from etkit.families.base import Family
from etkit.graph.methods import Methods, trace_decoder
from etkit.progress import stage
from etkit.quantize import samples
from etkit.quantize.layerwise import calibrate, calibrated_nodes
from etkit.quantize.plan import Plan, matrix_size
from etkit.runtime.prompts import Prompter

# Up to this many int4 weights a model gets every sample, and the float model alongside. Larger ones lose less to
# four bits, and would take hours.
_SMALL_MODEL = 700_000_000
_POSITIONS = {True: int(os.environ.get("POS", 16384)), False: 6144}


def calibrate_decoder(family: Family, methods: Methods, prompter: Prompter, plan: Plan) -> None:
    length = min(samples.LENGTH + (methods.media.tokens_per_unit if methods.media else 0), methods.limits.stock_context)
    graph = trace_decoder(family, length, length, all_positions=True)
    weights = sum(matrix_size(node) for node in calibrated_nodes(graph, plan) if node.op.__name__.startswith("linear"))
    is_small = weights <= _SMALL_MODEL
    chosen = samples.read_samples(family.recipe.calibration, prompter, length, _POSITIONS[is_small])
    with stage("Preparing the calibration samples", len(chosen)) as advance:
        inputs = []
        for sample in chosen:
            inputs += samples.decoder_inputs(sample, prompter, methods.decoder | methods.encoder, length)
            advance(1)
    with stage(f"Calibrating on {sum(sample.shape[1] for sample in inputs):,} positions", weights) as advance:
        calibrate(graph, inputs, plan, is_small and not os.environ.get("NOCORR"), advance)
