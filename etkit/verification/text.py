"""Score a text of any length, a window at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from etkit.errors import UsageError
from etkit.progress import stage
from etkit.runtime.model import Model
from etkit.spec.fidelity import Distance
from etkit.text import blocks, open_text
from etkit.verification.cases import Case
from etkit.verification.compare import original_of, run_bundle
from etkit.verification.metrics import Errors, Tolerance
from etkit.verification.ties import settled_alike

WINDOW = 256
_BLOCK_CHARACTERS = 1 << 14


class TextFigures(Distance):
    perplexity: float
    reference_perplexity: float


@dataclass
class TextScore:
    errors: Errors = field(default_factory=Errors)
    loss: float = 0.0
    reference_loss: float = 0.0

    def add(self, logits: torch.Tensor, expected: torch.Tensor, tokens: list[int]) -> None:
        self.errors.extend(Errors.between(logits, expected))
        targets = torch.tensor(tokens)
        self.loss += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
        self.reference_loss += float(torch.nn.functional.cross_entropy(expected, targets, reduction="sum"))

    def summary(self) -> TextFigures:
        count = len(self.errors.kl)
        return {
            **self.errors.summary(),
            "perplexity": math.exp(self.loss / count),
            "reference_perplexity": math.exp(self.reference_loss / count),
        }


def windows(path: Path, tokenizer: Any, size: int, max_tokens: int) -> Iterator[tuple[list[int], list[int]]]:
    """Each window's start (BOS, or its first token) and the tokens to predict after it: `max_tokens` in all."""
    bos = tokenizer.encode("A")[: -len(tokenizer.encode("A", add_special_tokens=False))]
    waiting: list[int] = []
    with open_text(path) as file:
        unread = blocks(file, _BLOCK_CHARACTERS)
        while max_tokens > 0:
            while len(waiting) <= size and (block := next(unread, None)):
                waiting += tokenizer.encode(block, add_special_tokens=False)
            window = [*bos, *waiting[: min(size, max_tokens) + (not bos)]]
            start, waiting = max(len(bos), 1), waiting[len(window) - len(bos) :]
            if len(window) <= start:
                return
            max_tokens -= len(window) - start
            yield window[:start], window[start:]


def score_text(model: Model, reference: Any, path: Path, max_tokens: int) -> TextScore:
    score, limits = TextScore(), model.manifest.limits
    with stage("Scoring the text", max_tokens) as advance:
        for start, tokens in windows(path, model.tokenizer, min(WINDOW, limits.context - 2), max_tokens):
            inputs = {"input_ids": torch.tensor([start])}
            run = run_bundle(model, Case("text", inputs, len(tokens), tokens))
            logits, original = torch.cat(run.logits), original_of(run, reference, model.manifest)
            score.add(logits, settled_alike(logits, original(), original, Tolerance.of(model.manifest)), run.tokens)
            advance(len(tokens))
    if not score.errors.kl:
        raise UsageError(f"{path} has too little text to score.", "Give a file with a sentence or more.")
    return score
