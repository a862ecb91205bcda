"""Time a bundle through the Python runner."""

import collections
import functools
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import psutil
import torch
from torch import Tensor

from etkit.errors import UsageError
from etkit.inputs.stitching import Prompt, is_placeholder
from etkit.progress import stage
from etkit.pte.native import load_program
from etkit.pte.profile import times_by_operator
from etkit.runtime.decoder import Decoder
from etkit.runtime.listening import Listener
from etkit.runtime.loaded import Loaded
from etkit.runtime.programs import Programs, open_programs
from etkit.spec.embedding import METHOD
from etkit.spec.manifest import Manifest, open_bundle
from etkit.spec.speech import DECODER, ENCODER
from etkit.spec.tasks import EMBEDDING, GENERATION, SPEECH

SHORT, PREFILL, LONG, STEPS = 64, 512, 1500, 32
SPOKEN, QUERY = 100, 16  # tokens

_NOTICE = (
    "The swimming pool will open an hour later on Sundays, because the water has to be tested before anyone goes in. "
    "Lessons for beginners are not affected, and season tickets remain valid until the end of the year. If you have "
    "booked a lane for the early morning, please ask at the desk for another time or for your money back."
)
_MISSPELT = _NOTICE.replace("because", "becuase").replace("valid", "vallid")
_TASKS = {
    "copying": (f"Correct this text.\n\n{_MISSPELT}\n\n", _NOTICE),
    "chatting": (
        "How do I keep a houseplant alive?\n\n",
        "Most plants die of too much water, so wait until the top of the soil is dry before you give them more. Put "
        "the pot near a window, but keep it out of strong sun and away from the heating. In spring you can add a "
        "little food, and if the roots grow out of the bottom of the pot, it is time for a larger one.",
    ),
}

Figures = Iterator[tuple[str, float]]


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


def _prompt(manifest: Manifest, length: int) -> Prompt:
    ids = torch.randint(manifest.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    return Prompt(ids.masked_fill(is_placeholder(ids, manifest.media), 0), [])


def measure(folder: Path, runs: int) -> dict[str, Spread]:
    """Each figure's median and range. Resident memory is what loading and running add to the process."""
    model, process, figures = Loaded(folder), psutil.Process(), collections.defaultdict(list)
    manifest = model.manifest
    names = [ENCODER, DECODER] if manifest.speech else list(manifest.methods)
    one_run = {GENERATION: _generating, SPEECH: _transcribing, EMBEDDING: _embedding}[manifest.task]
    before = process.memory_info().rss
    with model.running(), stage("Timing", runs) as advance:
        for _ in range(runs):
            model.programs.unload()
            gc.collect()
            figures["load_seconds"].append(sum(timed(model.programs.__getitem__, name) for name in names))
            for name, figure in one_run(model.programs, manifest):
                figures[name].append(figure)
            for name, figure in _on_texts(model) if manifest.task == GENERATION else ():
                figures[name].append(figure)
            figures["resident_megabytes"].append((process.memory_info().rss - before) / 1e6)
            advance(1)
    return {name: spread(values) for name, values in figures.items()}


def _generating(programs: Programs, manifest: Manifest) -> Figures:
    decoder, steps = Decoder(programs, manifest), min(STEPS, manifest.limits.stock_context // 2)
    short, prefill, long = (min(length, manifest.limits.stock_context - steps) for length in (SHORT, PREFILL, LONG))
    yield f"first_token_seconds_after_{short}", timed(decoder.prefill, _prompt(manifest, short))
    yield f"prefill_{prefill}_tokens_per_second", prefill / timed(decoder.prefill, _prompt(manifest, prefill))
    for length in dict.fromkeys((short, long)):
        seconds = timed(decoder.prefill, _prompt(manifest, length))
        tokens = _prompt(manifest, length + steps).input_ids[length:].tolist()  # at random, so that none is guessed
        yield f"decode_at_{length}_tokens_per_second", steps / sum(timed(decoder.step, token) for token in tokens)
    if long != prefill:
        yield f"prefill_{long}_tokens_per_second", long / seconds
    for medium in manifest.media:
        encoder = medium.method if len(manifest.media) > 1 else "encoder"
        yield f"{encoder}_seconds", timed(programs[medium.method], torch.randn(medium.unit_shape))


def _on_texts(model: Loaded) -> Figures:
    """The replies are fixed, so that every model is timed on the same task whatever it would say."""
    decoder, limit = Decoder(model.programs, model.manifest), model.manifest.limits.stock_context // 2
    for task, texts in _TASKS.items():
        request, reply = (model.tokenizer.encode(text, add_special_tokens=False)[:limit] for text in texts)
        decoder.prefill(Prompt(torch.tensor(request), []))
        yield f"decode_{task}_tokens_per_second", len(reply) / sum(timed(decoder.step, token) for token in reply)


def _transcribing(programs: Programs, manifest: Manifest) -> Figures:
    """A window, and as many tokens as brisk speech has in one."""
    assert manifest.speech is not None
    listener, speech, steps = Listener(programs, manifest), manifest.speech, min(SPOKEN, manifest.limits.context - 1)
    encoding = timed(listener.hear, torch.randn(speech.features_shape))
    first = timed(listener.logits_after, [speech.start_token])
    decoding = sum(timed(listener.decoder.step, 1) for _ in range(steps))
    yield from {"encoder_seconds": encoding, "first_token_seconds": first}.items()
    yield "decode_tokens_per_second", steps / decoding
    yield "audio_seconds_per_second", speech.window_seconds / (encoding + first + decoding)


def _embedding(programs: Programs, manifest: Manifest) -> Figures:
    for length in _text_lengths(manifest):
        inputs, count = _text(manifest, length), max(2, PREFILL // length)
        programs[METHOD](*inputs)  # its working memory is allocated
        yield (
            f"texts_of_{length}_tokens_per_second",
            count / sum(timed(programs[METHOD], *inputs) for _ in range(count)),
        )


def _text_lengths(manifest: Manifest) -> list[int]:
    return sorted({min(length, manifest.limits.context) for length in (QUERY, PREFILL)})


def _text(manifest: Manifest, length: int) -> list[Tensor]:
    return [_prompt(manifest, length).input_ids[None], torch.ones(1, length, dtype=torch.int64)]


def profile(folder: Path) -> dict[str, dict[str, float]]:
    """Milliseconds by operator, for each kind of call that the bundle makes."""
    manifest = open_bundle(folder)
    if manifest.device is None:
        raise UsageError(
            "--profile reads ExecuTorch's profiler, and this is a pt2 bundle.", "Use torch.profiler on it."
        )
    program = load_program(folder / manifest.methods[manifest.decoder_method], profiled=True)
    method, titles = functools.cache(program.load_method), []
    for title, name, inputs in _profiled_calls(open_programs(folder, manifest), manifest):
        method(name).call(inputs)
        titles.append(title)
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "etdump")
        program.write_etdump_result_to_file(str(dump))
        calls = times_by_operator(dump)[-len(titles) :]
    return {title: times for title, times in zip(titles, calls, strict=True) if title}


def _profiled_calls(programs: Programs, manifest: Manifest) -> Iterator[tuple[str, str, list[Tensor]]]:
    """Each call's title, method and inputs. Of those with one title the last is shown, and none without."""
    name = manifest.decoder_method
    if manifest.embedding:
        yield from ((f"{length} tokens", name, _text(manifest, length)) for length in _text_lengths(manifest) * 2)
    elif manifest.speech:
        features, token = torch.randn(manifest.speech.features_shape), torch.ones(1, 1, dtype=torch.int64)
        encoded = programs[ENCODER](features)
        yield from [("the encoder", ENCODER, [features])] * 2
        for position in (0, 1, 0, 1, 2):
            yield "a later token" if position else "the first token", name, [token, torch.tensor([position]), encoded]
    else:  # one chunk of prefill and one token, each at the end of a long context
        size, end = manifest.limits.max_input_length, min(LONG, manifest.limits.stock_context - 1)
        spans = [*((start, min(start + size, end)) for start in range(0, end, size)), (end, end + 1)]
        shown = {spans[-1], spans[-3:][0]}
        for start, stop in spans:
            ids = torch.ones(1, stop - start, dtype=torch.int64)
            inputs = [programs["token_embedding"](ids) if manifest.media else ids, torch.arange(start, stop)]
            yield f"positions {start} to {stop - 1}" if (start, stop) in shown else "", name, inputs
