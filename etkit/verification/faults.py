"""The check that ends an export, which tells faults from rounding.

The bundle's distance from the original is mostly rounding, in which a fault can hide. So the chain between them is
checked link by link, each at the float tolerance: the original against the traced graph with its float weights, and
that graph against the written file.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etkit.backends.base import Written
from etkit.errors import NEEDS_FAMILY, CheckError, Fault
from etkit.graph import sweep
from etkit.graph.ir import Graph
from etkit.inputs.stitching import Method, is_placeholder
from etkit.progress import stage
from etkit.runtime.decoder import Decoder
from etkit.spec.fidelity import FLOAT_TOLERANCE, Closeness, Fidelity
from etkit.spec.manifest import Manifest
from etkit.verification import embedding, speech
from etkit.verification.cases import standard_cases
from etkit.verification.compare import Result, Run, original_of
from etkit.verification.metrics import Errors, Tolerance, relative_error
from etkit.verification.ties import settled_alike
from etkit.verification.verdict import Verdict, check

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
    float_graphs: Mapping[str, Graph]  # those that were written, unless they are in half precision
    written: Written


def check_export(folder: Path, build: Build, reference: Any, scratch: Path) -> Fidelity | Closeness:
    """The figures that the bundle keeps. Raises a CheckError unless it is faithful."""
    manifest = build.manifest
    with _refused(_OUR_FAULT):
        verdict, trace_error = _compared(folder, manifest, reference)
    figures, failures = verdict.summary(), verdict.failures()
    if manifest.precision == "float32":
        if failures:
            raise _unfaithful(failures[0], NEEDS_FAMILY)
        return figures
    with stage("Telling faults from rounding"):
        with _refused(NEEDS_FAMILY):
            figures["graph_error"] = trace_error(build.float_graphs)
        with _refused(_OUR_FAULT):
            can_overflow = manifest.precision in ("float16", "bfloat16")
            if not (can_overflow and math.inf in figures.values()):  # an overflow agrees with nothing
                figures["file_error"] = build.written.audit(verdict.exact_exchanges(), scratch)
    if failures:
        cause = f"{manifest.precision} loses too much of this model, so no bundle was written: {failures[0]}."
        raise CheckError(cause, _LESS_ROUNDING[manifest.precision])
    return figures


def _compared(
    folder: Path, manifest: Manifest, reference: Any
) -> tuple[Verdict | embedding.EmbeddingVerdict, Callable[[Mapping[str, Graph]], float]]:
    """The verdict on the standard cases, and the function that holds float graphs to the original on them."""
    if manifest.embedding:
        embedded = embedding.check_embedder(folder, reference)
        return embedded, lambda graphs: embedding.check_trace(graphs, embedded)
    if manifest.speech:
        heard = speech.check_recognizer(folder, reference, [], _STEPS)
        return heard, lambda graphs: speech.check_trace(graphs, heard)
    verdict = check(folder, reference, lambda model: standard_cases(model.prompter, manifest, _STEPS, short=True))
    return verdict, lambda graphs: check_trace(graphs, manifest, verdict.results, reference)


@contextlib.contextmanager
def _refused(remedy: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise _unfaithful(str(fault), remedy) from fault


def _unfaithful(failure: str, remedy: str) -> CheckError:
    return CheckError(f"The export is not faithful, so no bundle was written: {failure}.", remedy)


def check_trace(graphs: Mapping[str, Graph], manifest: Manifest, results: Sequence[Result], reference: Any) -> float:
    """The largest logit error of the float32 graphs. Raises a Fault past the float tolerance."""
    chosen, tolerance = [result for result in results if result.run.case.exact_steps], Tolerance.exact(manifest)
    sequences, wanted = zip(*(_decoder_calls(graphs, manifest, result.run) for result in chosen), strict=True)
    outputs, largest = iter(sweep.sweep(graphs[manifest.decoder_method], sequences)), 0.0
    for result, calls, numbers in zip(chosen, sequences, wanted, strict=True):
        if manifest.media:
            _check_embeddings(result, calls, manifest)
        own = [next(outputs)[0][0, :, : manifest.vocab_size] for _ in calls]
        found = torch.cat([own[number] for number in numbers])
        expected = settled_alike(found, result.expected, original_of(result.run, reference, manifest), tolerance)
        errors = Errors.between(found, expected[: len(numbers)])
        step = errors.first_past(tolerance)
        if step is not None:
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

    programs: dict[str, Method] = {name: functools.partial(_one_call, graph) for name, graph in graphs.items()}
    decoder = Decoder(programs | {manifest.decoder_method: note}, manifest)
    with torch.inference_mode():
        decoder.prefill(run.prompt)
        ends = [len(calls) - 1]
        for token in run.tokens[: min(run.case.exact_steps, len(run.tokens)) - 1]:
            decoder.step(token)
            ends.append(len(calls) - 1)
    return calls, ends


def _one_call(graph: Graph, *inputs: Tensor) -> Tensor:
    return sweep.sweep(graph, [[inputs]])[0][0]


def _check_embeddings(result: Result, calls: Sequence[sweep.Inputs], manifest: Manifest) -> None:
    assert result.embeddings is not None
    expected = result.embeddings
    found = torch.cat([inputs[0] for inputs in calls], 1)[0, : len(expected), : expected.shape[1]]
    ids = result.run.prompt.input_ids
    parts = {medium.method.replace("_", " "): is_placeholder(ids, [medium]) for medium in manifest.media}
    for part, rows in (parts | {"table": ~is_placeholder(ids, manifest.media)}).items():
        error = relative_error(found[rows], expected[rows])
        if not error <= FLOAT_TOLERANCE:
            raise Fault(f"its traced graph differs from the model, in the {part} (relative error {error:.2g})")
