"""Time a bundle through the Python runner."""

import collections
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import psutil
import torch

from etkit.errors import UsageError
from etkit.inputs.stitching import Prompt, is_placeholder
from etkit.progress import stage
from etkit.pte.native import load_program
from etkit.pte.profile import times_by_operator
from etkit.runtime.model import Model
from etkit.runtime.programs import open_programs

SHORT, PREFILL, LONG, STEPS = 64, 512, 1500, 32


def timed(function: Callable[..., Any], *args: Any) -> float:
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


class Spread(TypedDict):
    median: float
    min: float
    max: float


def spread(values: list[float]) -> Spread:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _prompt(model: Model, length: int) -> Prompt:
    ids = torch.randint(model.manifest.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    return Prompt(ids.masked_fill(is_placeholder(ids, model.manifest.media), 0), [])


def measure(folder: Path, runs: int) -> dict[str, Spread]:
    """Each figure's median and range. Resident memory is what loading and running add to the process."""
    model, process = Model(folder), psutil.Process()
    manifest, figures = model.manifest, collections.defaultdict(list)
    steps = min(STEPS, manifest.limits.stock_context // 2)
    short, prefill, long = (min(length, manifest.limits.stock_context - steps) for length in (SHORT, PREFILL, LONG))
    before = process.memory_info().rss
    with model.programs.threads(), torch.no_grad(), stage("Timing", runs) as advance:
        for _ in range(runs):
            model.programs.unload()
            gc.collect()
            figures["load_seconds"].append(sum(timed(model.programs.__getitem__, name) for name in manifest.methods))
            figures[f"first_token_seconds_after_{short}"].append(timed(model.decoder.prefill, _prompt(model, short)))
            figures[f"prefill_{prefill}_tokens_per_second"].append(
                prefill / timed(model.decoder.prefill, _prompt(model, prefill))
            )
            for length in dict.fromkeys((short, long)):
                seconds = timed(model.decoder.prefill, _prompt(model, length))
                figures[f"decode_at_{length}_tokens_per_second"].append(
                    steps / sum(timed(model.decoder.step, 1) for _ in range(steps))
                )
            if long != prefill:
                figures[f"prefill_{long}_tokens_per_second"].append(long / seconds)
            for medium in manifest.media:
                encoder = medium.method if len(manifest.media) > 1 else "encoder"
                unit = torch.randn(medium.unit_shape)
                figures[f"{encoder}_seconds"].append(timed(model.programs[medium.method], unit))
            figures["resident_megabytes"].append((process.memory_info().rss - before) / 1e6)
            advance(1)
    return {name: spread(values) for name, values in figures.items()}


def profile_decode(folder: Path) -> dict[str, dict[str, float]]:
    """Milliseconds by operator, for one chunk of prefill and for one token, each at the end of a long context."""
    manifest = Model(folder).manifest
    if manifest.device is None:
        raise UsageError(
            "--profile reads ExecuTorch's profiler, and this is a pt2 bundle.", "Use torch.profiler on it."
        )
    name = manifest.decoder_method
    program = load_program(folder / manifest.methods[name], profiled=True)
    method, programs, size = (
        program.load_method(name),
        open_programs(folder, manifest),
        manifest.limits.max_input_length,
    )
    end = min(LONG, manifest.limits.stock_context - 1)
    spans = [*((start, min(start + size, end)) for start in range(0, end, size)), (end, end + 1)]
    for start, stop in spans:
        ids = torch.ones(1, stop - start, dtype=torch.int64)
        method.call([programs["token_embedding"](ids) if manifest.media else ids, torch.arange(start, stop)])
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "etdump")
        program.write_etdump_result_to_file(str(dump))
        calls = times_by_operator(dump)[-len(spans) :]
    chosen = {len(spans) - 1, max(0, len(spans) - 3)}
    return {f"positions {spans[index][0]} to {spans[index][1] - 1}": calls[index] for index in sorted(chosen)}
