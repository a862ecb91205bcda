"""Time what a user waits for, beside the alternative, taking turns.

python scripts/latency.py runner NO_DRAFT_BUNDLE          # the Python runner and the stock one; start-up
python scripts/latency.py image SMOLVLM_BUNDLE PICTURE    # the first token, beside transformers and low detail
python scripts/latency.py encoder VOXTRAL_BUNDLE CHECKPOINT
"""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from measuring import ETKIT

import etkit
from etkit.inputs.messages import Message
from etkit.quiet import muted
from etkit.runtime.bench import timed

_PROMPT, _TOKENS = "Once upon a time, in a village by the sea, there lived", 128


def report(rounds: int, sides: dict[str, Callable[[], float]]) -> None:
    runs: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            runs[name].append(side())
    for name, values in runs.items():
        print(f"{name}: {statistics.median(values):.4g} ({min(values):.4g}-{max(values):.4g})")


def runner(bundle: str) -> None:
    model: Any = etkit.load(bundle)
    model.programs["forward"]
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    stock = TextLLMRunner(f"{bundle}/model.pte", f"{bundle}/{model.manifest.device.tokenizer.file}")

    def stock_speed() -> float:
        times: list[float] = []
        stock.reset()
        with muted(1, 2):
            config = GenerationConfig(echo=False, temperature=0, max_new_tokens=_TOKENS)
            stock.generate(_PROMPT, config, lambda piece: times.append(time.perf_counter()))
        return (len(times) - 1) / (times[-1] - times[0])

    def python_speed() -> float:
        reply = model.reply(model.prompter.raw(_PROMPT), lambda piece: None, max_new_tokens=_TOKENS)
        return reply.timings["decode_tokens_per_second"]

    def start_up() -> float:
        started = time.perf_counter()
        command = [*ETKIT, "generate", bundle, "--prompt", "Who are you?"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.communicate()
        return seconds

    report(15, {"stock runner, tokens/s": stock_speed, "Python runner, tokens/s": python_speed})
    report(3, {"etkit generate to its first token, s": start_up})


def image(bundle: str, picture: str) -> None:
    model: Any = etkit.load(bundle)
    original = transformers.AutoModelForImageTextToText.from_pretrained(
        model.manifest.source.model, dtype=torch.float32
    )
    inputs = model.prompter.chat([Message("user", "Describe this.", model.prompter.read([picture]))])

    def first_token(generator: Any) -> float:
        return timed(functools.partial(generator.generate, **inputs, max_new_tokens=1))

    def from_the_file(detail: str) -> float:
        model.decoder.forget()
        return timed(functools.partial(model.chat().send, "What is this?", [picture], detail=detail, max_new_tokens=1))

    report(2, {"etkit, s": lambda: first_token(model), "transformers, s": lambda: first_token(original)})
    report(3, {f"{detail} detail, s": functools.partial(from_the_file, detail) for detail in ("high", "low")})


@torch.inference_mode()
def encoder(bundle: str, checkpoint: str) -> None:
    model: Any = etkit.load(bundle)
    # Only the encoder's weights are read, and so only they take memory.
    original = transformers.AutoModelForMultimodalLM.from_pretrained(checkpoint, dtype="auto").model
    original.audio_tower.float(), original.multi_modal_projector.float()
    features, ours = torch.randn(model.manifest.media[0].unit_shape), model.programs["audio_encoder"]
    report(
        3,
        {
            "etkit, s": lambda: timed(ours, features),
            "transformers, s": lambda: timed(original.get_audio_features, features),
        },
    )


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"runner": runner, "image": image, "encoder": encoder}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
