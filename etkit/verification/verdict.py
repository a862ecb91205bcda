"""What a check found."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from etkit.backends.base import Sequences
from etkit.progress import stage
from etkit.runtime.model import Model
from etkit.spec.fidelity import Distance, Fidelity
from etkit.spec.manifest import Manifest
from etkit.verification.cases import Case
from etkit.verification.compare import Part, Result, StepExchange, blame, compare, run_bundle
from etkit.verification.conversations import Replies
from etkit.verification.metrics import Errors, Tolerance
from etkit.verification.stock import StockRun
from etkit.verification.text import TextFigures, TextScore


class CaseFigures(Distance):
    name: str
    encoder_error: float | None
    fault: Part | None
    fault_position: int | None
    first_different_token: int | None


class VerdictFigures(Fidelity):
    passed: bool
    failures: list[str]
    cases: list[CaseFigures]
    replies: dict[str, Replies]  # by case, for one's own conversations
    text: TextFigures | None
    stock_runner: StockRun | None


@dataclass
class Verdict:
    manifest: Manifest
    results: list[Result]
    text: TextScore | None = None
    stock: StockRun | None = None
    replies: dict[str, Replies] = field(default_factory=dict)
    errors: Errors = field(init=False)

    def __post_init__(self) -> None:
        self.errors = Errors()
        for result in self.results:
            self.errors.extend(result.errors)
        tolerance = Tolerance.of(self.manifest)
        if self.errors.first_past(tolerance) is not None and not any(result.fault for result in self.results):
            worst = max(self.results, key=lambda result: float(np.mean(result.errors.kl)))
            blame(worst, worst.errors.first_past(tolerance) or 0)

    @property
    def passed(self) -> bool:
        return not self.failures()

    def failures(self) -> list[str]:
        found = [f"'{result.name}' {_describe(result)}" for result in self.results if result.fault]
        position = self.text.errors.first_past(Tolerance.of(self.manifest)) if self.text else None
        if self.text and position is not None:
            kl = np.mean(self.text.errors.kl)
            found.append(f"the text differs too much (KL {kl:.3g}), first at position {position}")
        if self.stock and self.stock["problem"]:
            found.append(f"the stock runner {self.stock['problem']}")
        return found

    def summary(self) -> Fidelity:
        """The figures that a bundle keeps."""
        free = [result.errors.same_top for result in self.results if result.is_free]
        encoder_errors = [result.encoder_error for result in self.results if result.encoder_error is not None]
        return {
            **self.errors.summary(),
            "tokens_agreed": sum([*same, False].index(False) for same in free),
            "tokens": sum(map(len, free)),
            "encoder_error": max(encoder_errors, default=None),
        }

    def exact_exchanges(self) -> Mapping[str, Sequences]:
        """By method, and for each run: the calls of its first steps."""
        exchanges: dict[str, list[list[StepExchange]]] = {}
        for run in (result.run for result in self.results):
            for name, calls in run.calls.items():
                if early := [call for call in calls if call.step < run.case.exact_steps]:
                    exchanges.setdefault(name, []).append(early)
        return exchanges

    def to_dict(self) -> VerdictFigures:
        return {
            "passed": self.passed,
            "failures": self.failures(),
            **self.summary(),
            "cases": [_figures(result) for result in self.results],
            "replies": self.replies,
            "text": self.text.summary() if self.text else None,
            "stock_runner": self.stock,
        }


def _figures(result: Result) -> CaseFigures:
    return {
        "name": result.name,
        **result.errors.summary(),
        "encoder_error": result.encoder_error,
        "fault": result.fault,
        "fault_position": result.fault_position,
        "first_different_token": _first_different(result),
    }


def _first_different(result: Result) -> int | None:
    same = result.errors.same_top
    return None if all(same) else result.prompt_tokens + same.index(False)


def _describe(result: Result) -> str:
    figures = result.errors.summary()
    if result.fault == "encoder":
        detail = f"relative error {result.encoder_error:.3g}"
    elif np.isinf(figures["max_logit_error"]):
        detail = "its logits are not finite"
    else:
        detail = f"KL {figures['kl']:.3g}, logit error {figures['max_logit_error']:.3g}"
    return f"differs in the {result.fault}, first at position {result.fault_position} ({detail})"


def check(bundle: Path, reference: Any, make_cases: Callable[[Model], Sequence[Case]]) -> Verdict:
    """The bundle runs first and is then unloaded, so that it and the original never need memory at once."""
    model = Model(bundle)
    manifest, cases = model.manifest, make_cases(model)
    with stage("Checking against transformers", 3 * len(cases)) as advance:
        runs, results = [], []
        for case in cases:
            runs.append(run_bundle(model, case))
            advance(1)
        del model
        gc.collect()
        for run in runs:
            results.append(compare(run, reference, manifest))
            advance(2)
    return Verdict(manifest, results)
