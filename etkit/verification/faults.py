"""The check that ends an export, which tells faults from rounding.

The bundle's distance from the original is mostly rounding, in which a fault can hide. So the chain between them is
checked link by link, each at the float tolerance: the original against the traced graph with its float weights, and
that graph against the written file.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etkit.bundle.manifest import Manifest
from etkit.errors import NEEDS_FAMILY, CheckError
from etkit.graph import sweep
from etkit.graph.evaluate import run as run_graph
from etkit.graph.ir import Graph, State
from etkit.lower import pt2
from etkit.lower.xnnpack.probe import Written, write_probes
from etkit.progress import stage
from etkit.quantize.plan import Plan
from etkit.runtime.decoder import Decoder
from etkit.runtime.programs import Function
from etkit.runtime.stitching import read_prompt
from etkit.verification.audit import Audit
from etkit.verification.cases import standard_cases
from etkit.verification.compare import Exchange, Result, Run
from etkit.verification.metrics import FLOAT_TOLERANCE, Errors, Fault, Tolerance
from etkit.verification.verdict import check

_STEPS = 16
_LESS_ROUNDING = {
    "int4": "Try --quantize int8, or --calibration with text like yours.",
    "int8": "Keep the sensitive layers in float with a recipe's rules, or all with --quantize none.",
    "float16": "Try --dtype bfloat16 or float32: float16 overflows in some models.",
    "bfloat16": "Try --dtype float32.",
}
_OUR_FAULT = "This is a fault of etkit's, and not of the checkpoint: please report it."


@dataclass
class Build:
    """What an export made."""

    manifest: Manifest
    graphs: Mapping[str, Graph]  # as they were written
    float_graphs: Mapping[str, Graph]  # the same, unless those are in half precision
    plan: Plan
    files: Sequence[Written]  # of the XNNPACK backend


def check_export(folder: Path, build: Build, reference: Any, scratch: Path) -> dict[str, Any]:
    """The figures that the bundle keeps. Raises a CheckError unless it is faithful."""
    manifest = build.manifest
    with _refused(_OUR_FAULT):
        verdict = check(folder, reference, lambda model: standard_cases(model.prompter, manifest, _STEPS, short=True))
    figures, failures = verdict.summary(), verdict.failures()
    if manifest.precision == "float32":
        if failures:
            raise _unfaithful(failures[0], NEEDS_FAMILY)
        return figures
    runs = [result.run for result in verdict.results]
    with stage("Telling faults from rounding"):
        with _refused(NEEDS_FAMILY):
            figures["graph_error"] = check_trace(build.float_graphs, manifest, verdict.results)
        with _refused(_OUR_FAULT):
            if manifest.backend == "xnnpack":
                figures["file_error"] = check_pte(build.files, build.graphs, build.plan, runs, scratch)
            elif math.isfinite(figures["max_logit_error"]):  # an overflow agrees with nothing
                figures["file_error"] = check_pt2(build.graphs, runs)
    if failures:
        cause = f"{manifest.precision} loses too much of this model, so no bundle was written: {failures[0]}."
        raise CheckError(cause, _LESS_ROUNDING[manifest.precision])
    return figures


@contextlib.contextmanager
def _refused(remedy: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise _unfaithful(str(fault), remedy) from fault


def _unfaithful(failure: str, remedy: str) -> CheckError:
    return CheckError(f"The export is not faithful, so no bundle was written: {failure}.", remedy)


def check_trace(graphs: Mapping[str, Graph], manifest: Manifest, results: Sequence[Result]) -> float:
    """The largest logit error of the float32 graphs. Raises a Fault past the float tolerance."""
    chosen, tolerance = [result for result in results if result.run.case.exact_steps], Tolerance.exact(manifest)
    sequences, wanted = zip(*(_decoder_calls(graphs, manifest, result.run) for result in chosen), strict=True)
    outputs, largest = iter(sweep.sweep(graphs[manifest.decoder_method], sequences)), 0.0
    for result, calls, numbers in zip(chosen, sequences, wanted, strict=True):
        if manifest.media:
            _check_embeddings(result, calls, manifest)
        own = [next(outputs)[0, :, : manifest.vocab_size] for _ in calls]
        errors = Errors.between(torch.cat([own[number] for number in numbers]), result.expected[: len(numbers)])
        if (step := errors.first_past(tolerance)) is not None:
            raise Fault(
                f"its traced graph differs from the model, in the {'decode' if step else 'prefill'} of "
                f"'{result.name}' (logit error {errors.logit_error[step]:.2g})"
            )
        largest = max(largest, *errors.logit_error)
    return largest


def _decoder_calls(graphs: Mapping[str, Graph], manifest: Manifest, run: Run) -> tuple[list[sweep.Inputs], list[int]]:
    """The decoder's inputs for a run's first steps, and which of those calls ends each step."""
    calls: list[sweep.Inputs] = []

    def note(*inputs: Tensor) -> Tensor:
        calls.append(inputs)
        return torch.zeros(1, 1, manifest.vocab_size)

    programs: dict[str, Function] = {name: functools.partial(_one_call, graph) for name, graph in graphs.items()}
    decoder = Decoder(programs | {manifest.decoder_method: note}, manifest)
    with torch.inference_mode():
        decoder.prefill(read_prompt(run.case.inputs, manifest.media))
        ends = [len(calls) - 1]
        for token in run.tokens[: min(run.case.exact_steps, len(run.tokens)) - 1]:
            decoder.step(token)
            ends.append(len(calls) - 1)
    return calls, ends


def _one_call(graph: Graph, *inputs: Tensor) -> Tensor:
    return sweep.sweep(graph, [[inputs]])[0]


def _check_embeddings(result: Result, calls: Sequence[sweep.Inputs], manifest: Manifest) -> None:
    assert manifest.media is not None and result.embeddings is not None
    expected = result.embeddings
    found = torch.cat([inputs[0] for inputs in calls], 1)[0, : len(expected), : expected.shape[1]]
    is_media = result.run.case.inputs["input_ids"][0] == manifest.media.placeholder_id
    for part, rows in (("encoder", is_media), ("table", ~is_media)):
        error = float((found - expected)[rows].norm() / expected[rows].norm().clamp(min=1e-20))
        if not error <= FLOAT_TOLERANCE:
            raise Fault(f"its traced graph differs from the model, in the {part} (relative error {error:.2g})")


def check_pte(
    files: Sequence[Written], graphs: Mapping[str, Graph], plan: Plan, runs: Sequence[Run], scratch: Path
) -> float:
    """The largest error of the written files against their graphs. Raises a Fault past the float tolerance."""
    exchanges = _exact_exchanges(runs)
    calls = {name: [call.inputs for own in sequences for call in own] for name, sequences in exchanges.items()}
    largest = 0.0
    for written in files:
        for name, probe in write_probes(written, calls, scratch / "probe.pte").items():
            sequences = [[call.inputs for call in own] for own in exchanges[name]]
            outputs = [call.output for own in exchanges[name] for call in own]
            largest = max(largest, Audit(graphs[name], plan, probe).run(sequences, outputs))
        (scratch / "probe.pte").unlink(missing_ok=True)
    return largest


@torch.inference_mode()
def check_pt2(graphs: Mapping[str, Graph], runs: Sequence[Run]) -> float:
    """As `check_pte`. A program in half precision calls the same kernels as its graph does, so it rounds alike."""
    largest = 0.0
    for name, sequences in _exact_exchanges(runs).items():
        for calls in sequences:
            states: dict[State, Tensor] = {}
            for call in calls:
                expected = run_graph(graphs[name], *call.inputs, states=states, fixed=pt2.buffer_of).float()
                error = float((call.output - expected).abs().max() / expected.std())
                if not error <= FLOAT_TOLERANCE:
                    raise Fault(f"the written program differs from its graph in {name} (error {error:.2g})")
                largest = max(largest, error)
    return largest


def _exact_exchanges(runs: Sequence[Run]) -> dict[str, list[list[Exchange]]]:
    """By method, and for each run: the calls of its first steps."""
    exchanges: dict[str, list[list[Exchange]]] = {}
    for run in runs:
        for name, calls in run.calls.items():
            if early := [call for call in calls if call.step < run.case.exact_steps]:
                exchanges.setdefault(name, []).append(early)
    return exchanges
