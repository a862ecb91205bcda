"""Run a case through the bundle and then the original, and say which part is at fault if they differ."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from etkit.backends.base import Exchange
from etkit.errors import DIVERGED, EtkitError, Fault, UsageError, first_line
from etkit.inputs.stitching import Method, Prompt, Unit, is_placeholder
from etkit.inputs.units import TOKEN_TYPES
from etkit.runtime.decoder import Decoder
from etkit.runtime.model import Model
from etkit.spec.manifest import Manifest
from etkit.spec.media import placeholder_ids
from etkit.verification.cases import Case
from etkit.verification.metrics import Errors, Tolerance, relative_error
from etkit.verification.ties import settled_alike

_SLACK_OF_ONE_CASE = 2  # a few positions' mean KL scatters more than that of all cases together


Part = Literal["encoder", "stitching", "prefill", "decode"]


@dataclass
class StepExchange(Exchange):
    step: int  # 0 in the prefill


@dataclass
class Run:
    """What the bundle did on a case."""

    case: Case
    prompt: Prompt
    tokens: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    calls: dict[str, list[StepExchange]] = field(default_factory=dict)  # by method


@dataclass
class Result:
    run: Run
    expected: Tensor  # the original's logits
    errors: Errors
    embeddings: Tensor | None = None  # what the original's decoder was given for the prompt, in a multimodal model
    encoder_error: float | None = None
    fault: Part | None = None
    fault_position: int | None = None

    @property
    def name(self) -> str:
        return self.run.case.name

    @property
    def prompt_tokens(self) -> int:
        return self.run.case.inputs["input_ids"].shape[1]

    @property
    def tokens(self) -> list[int]:
        """The bundle's choice at each step."""
        return torch.cat(self.run.logits).argmax(-1).tolist()

    @property
    def reference_tokens(self) -> list[int]:
        """The original's choice at each step, given the same tokens before it."""
        return self.expected.argmax(-1).tolist()

    @property
    def is_free(self) -> bool:
        """The bundle's choices were fed back, and not a fixed text."""
        return self.run.case.forced is None


class Watched(dict[str, Method]):
    """A bundle's methods, whose calls are noted in a run."""

    def __init__(self, programs: Mapping[str, Method], run: Run) -> None:
        self._programs, self._run = programs, run

    def __missing__(self, name: str) -> Callable[..., Tensor]:
        def call(*inputs: Tensor) -> Tensor:
            try:
                output = self._programs[name](*inputs)
            except RuntimeError as error:
                raise Fault(f"its method {name} doesn't run ({first_line(error)})") from error
            # A copy, since media are stitched into the token embeddings in place.
            exchange = StepExchange(inputs, [output.clone()], step=len(self._run.logits))
            self._run.calls.setdefault(name, []).append(exchange)
            return output

        return call


def run_bundle(model: Model, case: Case) -> Run:
    run, manifest = Run(case, model.prompter.prompt(case.inputs)), model.manifest
    decoder = Decoder(Watched(model.programs, run), manifest)
    room = manifest.limits.context + 1 - len(run.prompt.input_ids)
    steps = min(case.steps, room, len(case.forced) if case.forced else room)
    # The original would look for media to put in a generated placeholder's place.
    last_tokens = placeholder_ids(manifest.media)
    last_tokens.update(() if case.forced else manifest.stop_tokens)
    with model.programs.threads(), torch.no_grad():
        run.logits.append(decoder.prefill(run.prompt))
        while True:
            run.tokens.append(case.forced[len(run.tokens)] if case.forced else int(run.logits[-1].argmax()))
            if len(run.tokens) >= steps or run.tokens[-1] in last_tokens:
                return run
            run.logits.append(decoder.step(run.tokens[-1]))


def reference_logits(
    reference: Any, inputs: Mapping[str, Any], tokens: list[int], recompute_after: int | None
) -> Tensor:
    """The original's logits before each of `tokens`, in one pass: each weight is read once."""
    start = inputs["input_ids"].shape[1]
    if recompute_after and start <= recompute_after < start + len(tokens) - 1:
        before = reference_logits(reference, inputs, tokens[: recompute_after - start + 1], None)
        return torch.cat([before, reference_logits(reference, inputs, tokens, None)[len(before) :]])
    with torch.inference_mode():
        output = reference(**followed_by(inputs, tokens[:-1]), use_cache=False, logits_to_keep=len(tokens))
    return output.logits[0, -len(tokens) :].float()


def followed_by(inputs: Mapping[str, Any], tokens: list[int]) -> dict[str, Any]:
    added = torch.tensor([tokens], dtype=torch.int64)
    tails = {"input_ids": added, "attention_mask": torch.ones_like(added)}
    tails |= dict.fromkeys(TOKEN_TYPES, torch.zeros_like(added))
    return {name: torch.cat([value, tails[name]], 1) if name in tails else value for name, value in inputs.items()}


def original_of(run: Run, reference: Any, manifest: Manifest) -> Callable[[], Tensor]:
    return functools.partial(reference_logits, reference, run.case.inputs, run.tokens, manifest.limits.recompute_after)


def compare(run: Run, reference: Any, manifest: Manifest) -> Result:
    seen: list[Tensor] = []
    decoder = reference.get_decoder() if manifest.media else reference

    def note_embeddings(module: Any, args: Any, kwargs: Any) -> None:
        seen.append(kwargs.get("inputs_embeds"))

    original = original_of(run, reference, manifest)
    with decoder.register_forward_pre_hook(note_embeddings, with_kwargs=True):
        expected = original()
    if expected.shape[1] == manifest.vocab_size:
        expected = settled_alike(torch.cat(run.logits), expected, original, Tolerance.of(manifest))
    result = judged(run, expected, reference, manifest)
    if manifest.media:
        result.embeddings = seen[0][0, : result.prompt_tokens]
        _check_embeddings(result, result.embeddings, manifest)
    return result


def judged(run: Run, expected: Tensor, reference: Any, manifest: Manifest) -> Result:
    """A run beside the original's logits."""
    if not expected.isfinite().all():
        broken = (name for name, weight in reference.named_parameters() if not weight.isfinite().all())
        raise EtkitError(f"The original model itself is not finite, in {next(broken, 'its logits')}.", DIVERGED)
    if expected.shape[1] != manifest.vocab_size:
        raise UsageError(
            f"The original has {expected.shape[1]:,} tokens and the bundle {manifest.vocab_size:,}.",
            "Pass the model that the bundle was exported from.",
        )
    result = Result(run, expected, Errors.between(torch.cat(run.logits), expected))
    step = result.errors.first_past(Tolerance.of(manifest), _SLACK_OF_ONE_CASE)
    if step is not None:
        blame(result, step)
    return result


def blame(result: Result, step: int) -> None:
    result.fault, result.fault_position = "decode" if step else "prefill", result.prompt_tokens + step


def _require_all_used(units: Sequence[Unit], calls: Sequence[Exchange]) -> None:
    """The stock runner takes all of an encoder's rows. Only a clip that was padded to a longer one's may have more."""
    longest = max(len(unit.positions) for unit in units)
    for unit, call in zip(units, calls, strict=False):
        rows, places = call.results[0].shape[1], len(unit.positions)
        if rows not in (places, places if unit.medium.variable_axis is None else longest):
            raise Fault(f"its {unit.medium.method} gives {rows} embeddings for a unit that has {places} placeholders")


def _check_embeddings(result: Result, expected: Tensor, manifest: Manifest) -> None:
    run, (length, width) = result.run, expected.shape
    stitched = torch.cat([call.inputs[0] for call in run.calls["text_decoder"]], 1)[0, :length, :width].float()
    intended, errors = stitched.clone(), {}  # by each medium's first position
    for medium in manifest.media:
        units = [unit for unit in run.prompt.units if unit.medium is medium]
        if units:
            _require_all_used(units, run.calls[medium.method])
            pairs = zip(run.calls[medium.method], units, strict=False)
            rows = torch.cat([call.results[0][0, : len(unit.positions), :width] for call, unit in pairs])
            places = is_placeholder(run.prompt.input_ids, [medium])
            intended[places] = rows.float()
            errors[int(places.nonzero()[0])] = relative_error(intended[places], expected[places])
    result.encoder_error = float(np.max([*errors.values()])) if errors else None
    wrong = [position for position, error in errors.items() if not error <= Tolerance.of(manifest).embeddings]
    # Stitching copies, so it is exact. A text row that is off by half its length is another token's.
    is_far = (stitched - expected).norm(dim=-1) > 0.5 * expected.norm(dim=-1) + 1e-6
    misplaced = (stitched != intended).any(-1) | (is_far & ~is_placeholder(run.prompt.input_ids, manifest.media))
    if wrong:
        result.fault, result.fault_position = "encoder", min(wrong)
    elif misplaced.any():
        result.fault, result.fault_position = "stitching", int(misplaced.nonzero()[0])
