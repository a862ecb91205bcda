"""Drive ExecuTorch's own runner as an app would: through a program of runners/, which knows only the bundle."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import soundfile

from etkit import synthetic
from etkit.bundle.manifest import Manifest
from etkit.progress import stage
from etkit.runtime.model import Model
from etkit.runtime.prompts import Message
from etkit.shipped import shipped_folder
from etkit.verification.cases import Case
from etkit.verification.compare import Run, run_bundle

_QUESTION = "What is this about? Answer in one sentence."
_STEPS = 12
_TIE = 0.1  # two logits this close, in standard deviations, may swap when an app resizes or chunks in its own way


def check_stock_runner(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """The runner's reply beside the Python runner's, with `problem` set if they differ."""
    assert manifest.device is not None
    if manifest.device.tokenizer.file is None:
        return {"program": None, "text": None, "problem": f"can't be used: {manifest.device.tokenizer.notes[0]}"}
    program = (
        "bare_loop.py" if manifest.recipe["split"] else "stock_multimodal.py" if manifest.media else "stock_text.py"
    )
    with stage("Checking the stock runner"), tempfile.TemporaryDirectory() as scratch:
        options, files = _media_file(manifest, Path(scratch))
        model = Model(folder)
        tokenizer = model.tokenizer
        run = run_bundle(
            model,
            Case("stock", model.prompter.chat([Message("user", _QUESTION, model.prompter.read(**files))]), _STEPS),
        )
        del model
        script = shipped_folder("runners") / program
        command: list[str | Path] = [
            sys.executable,
            "-B",
            script,
            folder,
            "--max-new-tokens",
            str(len(run.tokens)),
            *options,
            "--say",
            _QUESTION,
        ]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if child.returncode:
        last_words = (child.stderr.strip().splitlines() or ["no message"])[-1][:200]
        return {"program": program, "text": None, "problem": f"failed with status {child.returncode}: {last_words}"}
    text = json.loads(child.stdout)["text"]
    return {"program": program, "text": text, "problem": _difference(text, run, tokenizer, manifest)}


def _media_file(manifest: Manifest, scratch: Path) -> tuple[list[str], dict[str, list[Path]]]:
    if (media := manifest.media) is None:
        return [], {}
    if media.audio:
        soundfile.write(
            path := scratch / "sound.wav",
            synthetic.sound(7, 3, media.audio.sample_rate),
            media.audio.sample_rate,
            "FLOAT",
        )
        return ["--audio", str(path)], {"audio": [path]}
    synthetic.picture(7, 900, 200).save(path := scratch / "picture.png")
    return ["--image", str(path)], {"images": [path]}


def _difference(text: str, run: Run, tokenizer: Any, manifest: Manifest) -> str | None:
    def plain(text: str) -> str:
        return text.replace("\N{REPLACEMENT CHARACTER}", "").strip()

    tokens = [token for token in run.tokens if token not in manifest.stop_tokens]
    for step, logits in enumerate(run.logits):
        expected = plain(tokenizer.decode(tokens[: step + 1], clean_up_tokenization_spaces=False))
        if not (plain(text) == expected if step == len(run.logits) - 1 else plain(text).startswith(expected)):
            best, second = logits[0].topk(2).values
            return None if best - second < _TIE * logits.std() else f"says {text!r}, and the Python runner {expected!r}"
    return None
