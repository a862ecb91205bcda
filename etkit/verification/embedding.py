"""Compare an embedder with sentence-transformers."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.backends.base import Exchange, Sequences
from etkit.bundle.tokenizer import SAMPLES
from etkit.errors import DIVERGED, EtkitError, Fault, UsageError, first_line
from etkit.graph import sweep
from etkit.graph.ir import Graph
from etkit.progress import stage
from etkit.runtime.embedder import Embedder
from etkit.spec.embedding import METHOD
from etkit.spec.fidelity import Closeness
from etkit.spec.manifest import Manifest
from etkit.verification.cases import STORY
from etkit.verification.metrics import relative_error

# The largest relative error of any one embedding.
_EXACT = 1e-4
_TOLERANCE = {"float32": _EXACT, "int8": 0.1, "float16": 0.1, "bfloat16": 0.1, "int4": 0.35}
_PADDING = 3
_LONGEST_EXACT = 128  # tokens of a text that an export also follows inside the file


class TextFigures(TypedDict):
    name: str
    tokens: int
    error: float
    cosine: float


class EmbeddingFigures(Closeness):
    passed: bool
    failures: list[str]
    cases: list[TextFigures]


@dataclass
class Text:
    name: str
    text: str
    prompt_name: str | None = None
    is_padded: bool = False


@dataclass
class Compared:
    text: Text
    call: Exchange
    expected: Tensor

    def figures(self) -> TextFigures:
        [found] = self.call.results
        error = torch.tensor(relative_error(found, self.expected)).nan_to_num(torch.inf, torch.inf)
        cosine = F.cosine_similarity(found, self.expected).nan_to_num(0)
        return {
            "name": self.text.name,
            "tokens": self.call.inputs[0].shape[1],
            "error": float(error),
            "cosine": float(cosine),
        }


@dataclass
class EmbeddingVerdict:
    manifest: Manifest
    results: list[Compared]
    problems: list[str] = field(default_factory=list)  # beside the embeddings'

    @property
    def passed(self) -> bool:
        return not self.failures()

    def failures(self) -> list[str]:
        cases = sorted((result.figures() for result in self.results), key=lambda case: -case["error"])
        wrong = [case for case in cases if case["error"] > _TOLERANCE[self.manifest.precision]]
        return [
            *(f"'{case['name']}' differs (relative error {case['error']:.3g})" for case in wrong[:3]),
            *self.problems,
        ]

    def summary(self) -> Closeness:
        cases = [result.figures() for result in self.results]
        return {
            "texts": len(cases),
            "max_error": max(case["error"] for case in cases),
            "mean_error": sum(case["error"] for case in cases) / len(cases),
            "min_cosine": min(case["cosine"] for case in cases),
        }

    def to_dict(self) -> EmbeddingFigures:
        cases = [result.figures() for result in self.results]
        return {"passed": self.passed, "failures": self.failures(), **self.summary(), "cases": cases}

    def exact_exchanges(self) -> Mapping[str, Sequences]:
        calls = sorted((result.call for result in self.results), key=lambda call: call.inputs[0].shape[1])
        return {METHOD: [[call] for call in calls if call is calls[0] or call.inputs[0].shape[1] <= _LONGEST_EXACT]}


def check_embedder(folder: Path, reference: Any, texts: Sequence[Text] = ()) -> EmbeddingVerdict:
    """On `texts`; or, without any, on the standard ones."""
    model = Embedder(folder)
    manifest, texts = model.manifest, texts or _standard_texts(model)
    assert manifest.embedding is not None
    with stage("Checking against sentence-transformers", len(texts)) as advance:
        calls = [_call(model, text) for text in texts]
        del model
        gc.collect()
        if manifest.limits.context < manifest.embedding.original_context:  # or else its own files say where to cut
            reference.max_seq_length = min(reference.max_seq_length, manifest.limits.context)
        results = []
        for text, call in zip(texts, calls, strict=True):
            results.append(Compared(text, call, _expected(reference, text, manifest.embedding.dimension)))
            advance(1)
    return EmbeddingVerdict(manifest, results)


def _standard_texts(model: Embedder) -> list[Text]:
    """Calibration sees none of them."""
    sentence, context = STORY.partition(". ")[0], model.manifest.limits.context
    word = "a" if model.reader.embedding.pools_prompt else "lighthouse"  # a prompt's last token may swallow a short one
    texts = [
        Text("one word", word),
        Text("sentence", sentence),
        Text("paragraph", STORY),
        Text("padded", sentence, None, True),
    ]
    texts += [Text(f"prompt '{name}'", sentence, name) for name, prompt in model.reader.prompts.items() if prompt]
    texts += [Text(f"script {number}", f" {text} ") for number, text in enumerate(SAMPLES[:4], 1)]
    return [
        *texts,
        Text("past the longest", " ".join(f"Entry {number}. {STORY}" for number in range(context // 64 + 2))),
    ]


def _call(model: Embedder, text: Text) -> Exchange:
    [(ids, mask)] = model.reader.inputs([text.text], model.reader.prompt(text.prompt_name), may_cut=True)
    if text.is_padded:
        padding = (0, min(_PADDING, model.manifest.limits.context - ids.shape[1]))
        ids, mask = F.pad(ids, padding, value=model.tokenizer.pad_token_id or 0), F.pad(mask, padding)
    try:
        with model.running():
            return Exchange([ids, mask], [model.programs[METHOD](ids, mask)])
    except RuntimeError as error:
        raise Fault(f"its method {METHOD} doesn't run on {ids.shape[1]} tokens ({first_line(error)})") from error


def _expected(reference: Any, text: Text, dimension: int) -> Tensor:
    try:
        expected = reference.encode(
            [text.text], prompt_name=text.prompt_name, convert_to_tensor=True, show_progress_bar=False
        )
    except Exception as error:  # the libraries raise whatever a bad setting leads to
        raise EtkitError(
            f"The original doesn't run in sentence-transformers: {first_line(error)}.", "Mend its files."
        ) from error
    if not expected.isfinite().all():
        raise EtkitError("The original's embeddings are not finite.", DIVERGED)
    if expected.shape[1] != dimension:
        raise UsageError(
            f"The original's embeddings have {expected.shape[1]} dimensions and the bundle's {dimension}.",
            "Pass the model that the bundle was exported from.",
        )
    return expected.float()


def check_trace(graphs: Mapping[str, Graph], verdict: EmbeddingVerdict) -> float:
    """The largest error of the float32 graph. Raises a Fault past the float tolerance."""
    found, largest = sweep.sweep(graphs[METHOD], [[result.call.inputs] for result in verdict.results]), 0.0
    for [embedding], result in zip(found, verdict.results, strict=True):
        error = relative_error(embedding, result.expected)
        if not error <= _EXACT:
            raise Fault(
                f"its traced graph differs from the model, on '{result.text.name}' (relative error {error:.2g})"
            )
        largest = max(largest, error)
    return largest
