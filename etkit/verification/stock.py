"""Drive ExecuTorch's own runner as an app would: through a program of runners/, which knows only the bundle."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NotRequired, TypedDict

import soundfile
import torch

from etkit.bundle.pieces import NO_PIECES
from etkit.inputs import synthetic
from etkit.inputs.messages import Inputs, Source
from etkit.progress import stage
from etkit.runtime.model import Model
from etkit.shipped import shipped_folder
from etkit.spec.manifest import Manifest
from etkit.spec.media import Medium

_QUESTION = "What is this about? Answer in one sentence."
_NO_BINDING = "The speech runner has no Python binding. The standard case 'speech runner' makes its calls."
_STEPS = 12
_TIE = 0.1  # two logits this close, in standard deviations, may swap when an app resizes or chunks in its own way
_MOST_TIED = 8


class StockRun(TypedDict):
    program: str | None  # of runners/
    text: str | None
    problem: str | None
    skipped: NotRequired[str]  # why it was not run, where that is no fault of the bundle's


def check_stock_runner(folder: Path, manifest: Manifest) -> StockRun:
    """The runner's reply beside the Python runner's, with `problem` set if they differ."""
    assert manifest.device is not None
    if manifest.device.tokenizer.file is None:
        return {"program": None, "text": None, "problem": f"can't be used: {manifest.device.tokenizer.notes[0]}"}
    if manifest.speech:
        return {"program": None, "text": None, "problem": None, "skipped": _NO_BINDING}
    if ("first_with_media" if manifest.media else "first") not in manifest.device.prompt["turns"]:
        return {"program": None, "text": None, "problem": None, "skipped": NO_PIECES}
    program = _program(manifest)
    with stage("Checking the stock runner"), tempfile.TemporaryDirectory() as scratch:
        files = [(medium, _write_sample(medium, Path(scratch))) for medium in manifest.media]
        command = [sys.executable, "-B", shipped_folder("runners") / program, folder, "--max-new-tokens", _STEPS]
        command += [*(f"--{medium.modality}={path}" for medium, path in files), "--say", _QUESTION]
        child = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", check=False)
        model = Model(folder)
        sources: list[Source] = [(medium.modality, path) for medium, path in files]
        inputs = model.prompter.chat([model.prompter.message([*sources, ("text", _QUESTION)])])
    if child.returncode:
        last_words = (child.stderr.strip().splitlines() or ["no message"])[-1][:200]
        return {"program": program, "text": None, "problem": f"failed with status {child.returncode}: {last_words}"}
    text = json.loads(child.stdout)["generated"]
    return {"program": program, "text": text, "problem": difference(text, model, inputs)}


def _program(manifest: Manifest) -> str:
    if manifest.is_split:
        return "bare_loop.py"
    return "stock_multimodal.py" if manifest.media else "stock_text.py"


def _write_sample(medium: Medium, scratch: Path) -> Path:
    path = scratch / ("sound.wav" if medium.audio else "picture.png")
    if medium.audio:
        soundfile.write(path, synthetic.sound(7, 3, medium.audio.sample_rate), medium.audio.sample_rate, "FLOAT")
    else:
        synthetic.picture(7, 900, 200).save(path)
    return path


def difference(text: str, model: Model, inputs: Inputs) -> str | None:
    """None if `text` is a reply of the Python runner's, where each near tie may go either way."""
    prompt, manifest, said = model.prompter.prompt(inputs), model.manifest, _plain(text)
    steps = min(_STEPS, manifest.limits.stock_context + 1 - len(prompt.input_ids))

    def spelt(tokens: list[int]) -> str:
        return _plain(model.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def choices(tokens: list[int]) -> list[int]:
        logits = model.decoder.prefill(prompt.followed_by(tokens), reuse=True)[0]
        best = logits.topk(_MOST_TIED)
        return best.indices[best.values >= best.values[0] - _TIE * logits.std()].tolist()

    waiting: list[list[int]] = [[]]
    furthest: list[int] = []  # the longest start of `text` that was found, and the Python runner's next token
    with model.programs.threads(), torch.no_grad():
        while waiting:
            tokens = waiting.pop()
            candidates = choices(tokens) if len(tokens) < steps else []
            can_end = not candidates or any(token in manifest.stop_tokens for token in candidates)
            if can_end and spelt(tokens) == said:
                return None
            furthest = max(furthest, [*tokens, *candidates[:1]], key=len)
            longer = [[*tokens, token] for token in reversed(candidates) if token not in manifest.stop_tokens]
            waiting += [tokens for tokens in longer if said.startswith(spelt(tokens))]
    return f"says {text!r}, and the Python runner {spelt(furthest)!r}"


def _plain(text: str) -> str:
    return text.replace("\N{REPLACEMENT CHARACTER}", "").strip()
