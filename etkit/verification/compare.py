"""Run a case through the bundle and then the original, and say which part is at fault if they differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from etkit.bundle.manifest import Manifest
from etkit.errors import DIVERGED, EtkitError, UsageError, first_line
from etkit.runtime.decoder import Decoder
from etkit.runtime.model import Model
from etkit.runtime.programs import Function
from etkit.runtime.stitching import read_prompt
from etkit.verification.cases import Case
from etkit.verification.metrics import Errors, Fault, Tolerance

_SLACK_OF_ONE_CASE = 2  # a few positions' mean KL scatters more than that of all cases together


@dataclass
class Exchange:
    """One call of a method."""

    step: int  # 0 in the prefill
    inputs: tuple[Tensor, ...]
    output: Tensor


@dataclass
class Run:
    """What the bundle did on a case."""

    case: Case
    tokens: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    calls: dict[str, list[Exchange]] = field(default_factory=dict)  # by method


@dataclass
class Result:
    run: Run
    expected: Tensor  # the original's logits
    errors: Errors
    embeddings: Tensor | None = None  # what the original's decoder was given for the prompt, in a multimodal model
    encoder_error: float | None = None
    fault: str | None = None  # "encoder", "stitching", "prefill" or "decode"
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


class _Watched(dict[str, Function]):
    def __init__(self, programs: Mapping[str, Function], run: Run) -> None:
        self._programs, self._run = programs, run

    def __missing__(self, name: str) -> Callable[..., Tensor]:
        def call(*inputs: Tensor) -> Tensor:
            try:
                output = self._programs[name](*inputs)
            except RuntimeError as error:
                raise Fault(f"its method {name} doesn't run ({first_line(error)})") from error
            # A copy, since media are stitched into the token embeddings in place.
            self._run.calls.setdefault(name, []).append(Exchange(len(self._run.logits), inputs, output.clone()))
            return output

        return call


def run_bundle(model: Model, case: Case) -> Run:
    run, manifest = Run(case), model.manifest
    decoder, prompt = Decoder(_Watched(model.programs, run), manifest), read_prompt(case.inputs, manifest.media)
    steps = min(case.steps, len(case.forced or range(case.steps)), manifest.limits.context + 1 - len(prompt.input_ids))
    with model.programs.threads(), torch.no_grad():
        run.logits.append(decoder.prefill(prompt))
        while True:
            run.tokens.append(case.forced[len(run.tokens)] if case.forced else int(run.logits[-1].argmax()))
            # The original would look for media to put in a generated placeholder's place.
            is_placeholder = manifest.media and run.tokens[-1] == manifest.media.placeholder_id
            if (
                len(run.tokens) >= steps
                or is_placeholder
                or (not case.forced and run.tokens[-1] in manifest.stop_tokens)
            ):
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
    added = torch.tensor([tokens[:-1]], dtype=torch.int64)
    tails = {"input_ids": added, "attention_mask": torch.ones_like(added)}
    tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(added))
    longer = {name: torch.cat([value, tails[name]], 1) if name in tails else value for name, value in inputs.items()}
    with torch.inference_mode():
        return reference(**longer, use_cache=False, logits_to_keep=len(tokens)).logits[0, -len(tokens) :].float()


def compare(run: Run, reference: Any, manifest: Manifest) -> Result:
    seen: list[Tensor] = []
    decoder = reference.get_decoder() if manifest.media else reference
    with decoder.register_forward_pre_hook(
        lambda module, args, kwargs: seen.append(kwargs.get("inputs_embeds")), with_kwargs=True
    ):
        expected = reference_logits(reference, run.case.inputs, run.tokens, manifest.limits.recompute_after)
    if not expected.isfinite().all():
        broken = (name for name, weight in reference.named_parameters() if not weight.isfinite().all())
        raise EtkitError(f"The original model itself is not finite, in {next(broken, 'its logits')}.", DIVERGED)
    if expected.shape[1] != manifest.vocab_size:
        raise UsageError(
            f"The original has {expected.shape[1]:,} tokens and the bundle {manifest.vocab_size:,}.",
            "Pass the model that the bundle was exported from.",
        )
    ids, tolerance = run.case.inputs["input_ids"][0], Tolerance.of(manifest)
    result = Result(run, expected, Errors.between(torch.cat(run.logits), expected))
    if (step := result.errors.first_past(tolerance, _SLACK_OF_ONE_CASE)) is not None:
        blame(result, step)
    if manifest.media:
        result.embeddings = seen[0][0, : len(ids)]
        _check_embeddings(result, run, result.embeddings, ids == manifest.media.placeholder_id, manifest)
    return result


def blame(result: Result, step: int) -> None:
    result.fault, result.fault_position = "decode" if step else "prefill", result.prompt_tokens + step


def _check_embeddings(result: Result, run: Run, expected: Tensor, is_media: Tensor, manifest: Manifest) -> None:
    assert manifest.media is not None
    limit, width = Tolerance.of(manifest).embeddings, expected.shape[1]
    stitched = torch.cat([call.inputs[0] for call in run.calls["text_decoder"]], 1)[0, : len(expected), :width].float()
    intended = stitched.clone()
    if calls := run.calls.get(manifest.media.method):
        units = read_prompt(run.case.inputs, manifest.media).units
        rows = [call.output[0, : len(unit.positions), :width] for call, unit in zip(calls, units, strict=False)]
        intended[is_media] = torch.cat(rows).float()
        result.encoder_error = float((intended - expected)[is_media].norm() / expected[is_media].norm())
    # Stitching copies, so it is exact. A text row that is off by half its length is another token's.
    misplaced = (stitched != intended).any(-1) | ~is_media & (
        (stitched - expected).norm(dim=-1) > 0.5 * expected.norm(dim=-1) + 1e-6
    )
    if result.encoder_error is not None and not result.encoder_error <= limit:
        result.fault, result.fault_position = "encoder", int(is_media.nonzero()[0])
    elif misplaced.any():
        result.fault, result.fault_position = "stitching", int(misplaced.nonzero()[0])
