"""Compare a speech recognizer with the original, through each pair of methods that etkit or an app calls."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etkit.errors import Fault
from etkit.graph import sweep
from etkit.graph.ir import Graph
from etkit.inputs import synthetic
from etkit.inputs.sounds import Recording, window_features
from etkit.inputs.stitching import Prompt
from etkit.progress import stage
from etkit.pte.native import load_method, load_program
from etkit.runtime.recognizer import Recognizer
from etkit.spec.fidelity import FLOAT_TOLERANCE
from etkit.spec.manifest import Manifest
from etkit.spec.speech import DECODER, ENCODER, SAMPLE_ENCODER, STEERED_DECODER, TRANSLATING, Speech
from etkit.verification.cases import STORY, Case
from etkit.verification.compare import Result, Run, Watched, judged
from etkit.verification.metrics import Errors, Tolerance, relative_error
from etkit.verification.verdict import Verdict

_PAST_A_BLOCK = 136  # tokens
_BARRED = -1000.0  # no token that may be chosen has such a logit


@dataclass(kw_only=True)
class Spoken(Case):
    """Its inputs are the prompt's ids and the processor's features."""

    samples: Tensor
    encoder: str = ENCODER
    decoder: str = DECODER
    start_token: int | None = None  # what a steered decoder gets in place of the prompt's first

    def decoder_inputs(self, token: int, position: int, encoded: Tensor) -> list[Tensor]:
        is_steered = self.decoder == STEERED_DECODER
        ids, at = torch.tensor([[self.start_token if is_steered and not position else token]]), torch.tensor([position])
        return [ids, encoded, at] if is_steered else [ids, at, encoded]

    @property
    def prompt(self) -> list[int]:
        return self.inputs["input_ids"][0].tolist()


def check_recognizer(folder: Path, reference: Any, recordings: Sequence[Any], steps: int) -> Verdict:
    """On the first window of each of `recordings`; or, without any, on the standard cases."""
    model = Recognizer(folder)
    manifest = model.manifest
    with model.running():
        cases = _own_cases(model, recordings, steps) if recordings else _standard_cases(model, steps)
    with stage("Checking against transformers", 2 * len(cases)) as advance:
        runs, results = [], []
        for case in cases:
            runs.append(_run_bundle(model, folder, case))
            advance(1)
        del model
        gc.collect()
        for case, run in zip(cases, runs, strict=True):
            results.append(_compare(case, run, reference, manifest))
            advance(1)
    return Verdict(manifest, results)


def _case(model: Recognizer, name: str, samples: np.ndarray, prompt: list[int], steps: int, **others: Any) -> Spoken:
    ids = torch.tensor([[*prompt, model.speech.no_timestamps_token]])
    inputs = {"input_ids": ids, "input_features": window_features(model.processor, samples)}
    steps = min(steps, model.manifest.limits.context + 1 - ids.shape[1])
    return Spoken(name, inputs, steps, samples=torch.from_numpy(samples), **others)


def _standard_cases(model: Recognizer, steps: int) -> list[Spoken]:
    speech, words = model.speech, model.tokenizer.encode(f" {STORY * 2}", add_special_tokens=False)
    short, whole = (synthetic.sound(100, speech.window_seconds * part, speech.sample_rate) for part in (0.3, 1))
    usual, encoder = (
        speech.prompt(speech.language or "en", speech.task),
        SAMPLE_ENCODER if model.manifest.device else ENCODER,
    )
    cases = [
        _case(model, "sound", short, usual, steps),
        _case(model, "long transcript", whole, usual, _PAST_A_BLOCK, forced=words, exact_steps=2, encoder=encoder),
    ]
    language, token = [*speech.languages.items(), (None, 0)][len(speech.languages) // 2]
    steering = {"decoder": STEERED_DECODER, "start_token": token + TRANSLATING} if model.manifest.device else {}
    prompt = speech.prompt(language, "translate")
    return [*cases, _case(model, "speech runner", short, prompt, steps, forced=words, exact_steps=2, **steering)]


def _own_cases(model: Recognizer, recordings: Sequence[Any], steps: int) -> list[Spoken]:
    speech, cases = model.speech, []
    for number, source in enumerate(recordings, 1):
        samples = Recording(source, speech.sample_rate).ahead(speech.window)
        model.listener.hear(window_features(model.processor, samples))
        language = speech.language or model.listener.likeliest_language()
        cases.append(_case(model, f"recording {number}", samples, speech.prompt(language, speech.task), steps))
    return cases


def _run_bundle(model: Recognizer, folder: Path, case: Spoken) -> Run:
    run = Run(case, Prompt(case.inputs["input_ids"][0], []))
    programs, heard = Watched(model.programs, run), case.inputs["input_features"]
    if case.decoder == STEERED_DECODER:
        [heard] = load_method(load_program(folder / str(model.speech.preprocessor)), "forward").call([case.samples])
    with model.running():
        encoded = programs[case.encoder](case.samples if case.encoder == SAMPLE_ENCODER else heard)

        def logits_after(token: int, position: int) -> Tensor:
            return programs[case.decoder](*case.decoder_inputs(token, position, encoded))[
                0, :, : model.manifest.vocab_size
            ]

        for position, token in enumerate(case.prompt[:-1]):
            following = int(logits_after(token, position).argmax())
            if case.decoder == STEERED_DECODER and following != case.prompt[position + 1]:
                raise Fault(f"its {STEERED_DECODER} doesn't force the prompt, at position {position}")
        token = case.prompt[-1]
        while len(run.tokens) < case.steps and token != model.speech.end_token:
            run.logits.append(logits_after(token, len(case.prompt) + len(run.tokens) - 1).float())
            token = case.forced[len(run.tokens)] if case.forced else int(run.logits[-1].argmax())
            run.tokens.append(token)
    return run


def _compare(case: Spoken, run: Run, reference: Any, manifest: Manifest) -> Result:
    assert manifest.speech is not None
    ids = torch.tensor([[*case.prompt, *run.tokens[:-1]]])
    with torch.inference_mode():
        output = reference(input_features=case.inputs["input_features"], decoder_input_ids=ids, use_cache=False)
    expected = output.logits[0, -len(run.tokens) :].float()
    run.logits = list(_unsteered(case, torch.cat(run.logits), expected, manifest.speech).split(1))
    result = judged(run, expected, reference, manifest)
    result.embeddings = output.encoder_last_hidden_state
    result.encoder_error = relative_error(run.calls[case.encoder][0].results[0].float(), result.embeddings)
    if not result.encoder_error <= Tolerance.of(manifest).embeddings:
        result.fault, result.fault_position = "encoder", 0
    return result


def _unsteered(case: Spoken, logits: Tensor, expected: Tensor, speech: Speech) -> Tensor:
    """With the original's logits for the tokens that a steered decoder has to bar."""
    if case.decoder != STEERED_DECODER or logits.shape != expected.shape:
        return logits
    is_barred = torch.zeros_like(logits, dtype=torch.bool)
    is_barred[:, speech.suppressed] = is_barred[0, speech.suppressed_first] = True
    if (logits[is_barred] > _BARRED).any():
        raise Fault(f"its {STEERED_DECODER} doesn't bar the tokens that are no speech")
    return torch.where(is_barred, expected, logits)


def check_trace(graphs: Mapping[str, Graph], verdict: Verdict) -> float:
    """The largest logit error of the float32 graphs. Raises a Fault past the float tolerance."""
    manifest, largest = verdict.manifest, 0.0
    for result in verdict.results:
        case, run = result.run.case, result.run
        assert isinstance(case, Spoken) and manifest.speech and result.embeddings is not None
        if not case.exact_steps:
            continue
        [[encoded]] = sweep.sweep(graphs[case.encoder], [[run.calls[case.encoder][0].inputs]])
        if not (error := relative_error(encoded, result.embeddings)) <= FLOAT_TOLERANCE:
            raise Fault(f"its traced graph differs from the model, in the encoder (relative error {error:.2g})")
        tokens, expected = [*case.prompt, *run.tokens[: case.exact_steps - 1]], result.expected[: case.exact_steps]
        calls = [case.decoder_inputs(token, position, encoded) for position, token in enumerate(tokens)]
        rows = [logits[0, :, : manifest.vocab_size] for [logits] in sweep.sweep(graphs[case.decoder], [calls])]
        errors = Errors.between(
            _unsteered(case, torch.cat(rows[-len(expected) :]), expected, manifest.speech), expected
        )
        largest = max(largest, *errors.logit_error)
        if errors.first_past(Tolerance.exact(manifest)) is not None:
            raise Fault(f"its traced graph differs from the model, in the decoder (logit error {largest:.2g})")
    return largest
