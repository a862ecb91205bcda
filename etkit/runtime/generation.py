"""transformers' greedy and sampling loop, around a bundle's decoder."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, GenerationMixin, MaxLengthCriteria, PreTrainedConfig

from etkit.errors import UsageError, first_line, require_type
from etkit.inputs.messages import Inputs
from etkit.inputs.prompts import Prompter
from etkit.inputs.stitching import Prompt
from etkit.runtime.decoder import Decoder
from etkit.runtime.options import UNSUPPORTED, chosen_options
from etkit.spec.manifest import Manifest

FinishReason = Literal["stop", "length", "context", "interrupted"]

# When the context is full after so many new tokens: a shorter prompt to go on from, if there is one.
Shorter = Callable[[int], Inputs | None]

_LENGTHS = ("max_length", "min_length")


@dataclass
class Generation:
    """A reply as it grows."""

    prompt_ids: Tensor
    config: GenerationConfig
    token_ids: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    scores: list[Tensor] = field(default_factory=list)
    finish_reason: FinishReason = "interrupted"
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    dropped: int = 0  # positions by which the prompt became shorter on the way

    @property
    def prompt_tokens(self) -> int:
        return self.prompt_ids.shape[1] - self.dropped

    def output(self, kind: Callable[..., Any]) -> Any:
        """What `generate()` returns: the sequence, or if asked for, an output of this kind."""
        sequences = torch.cat([self.prompt_ids, torch.tensor([self.token_ids])], dim=1)
        if not self.config.return_dict_in_generate:
            return sequences
        return kind(sequences=sequences, scores=tuple(self.scores) or None, logits=tuple(self.logits) or None)


Run = Callable[[Callable[[int], None], bool], None]  # of `on_token` and `reuse`: it fills a Generation


def run_with_streamer(result: Generation, run: Run, streamer: Any, reuse: bool) -> None:
    if streamer is None:
        run(lambda token: None, reuse)
        return
    if not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        require_type("streamer", streamer, (), "one of transformers' streamers")
    streamer.put(result.prompt_ids)
    run(lambda token: streamer.put(torch.tensor([token])), reuse)
    streamer.end()


@dataclass
class _Ending:
    """The length and the stop tokens are compared as ints: as criteria, on tensors, they slow a small model down."""

    max_length: int
    stop_ids: Tensor | None
    criteria: Any


def _refuse_unsupported(config: GenerationConfig, chosen: dict[str, Any]) -> None:
    for name, off in UNSUPPORTED.items():
        if getattr(config, name, None) not in (None, off):
            remedy = "A bundle generates one sequence, greedily or by sampling."
            remedy += "" if name in chosen else f" The checkpoint's settings ask for more: pass {name}={off}."
            raise UsageError(f"`{name}` is not supported.", remedy)


class Generator(GenerationMixin):
    """Borrows transformers' reading of options, its logits processors and its stopping criteria."""

    def __init__(
        self, decoder: Decoder, manifest: Manifest, defaults: GenerationConfig, prompter: Prompter,
        shorter: Shorter | None = None,
    ) -> None:  # fmt: skip
        self.config = PreTrainedConfig(vocab_size=manifest.vocab_size)
        self.generation_config = defaults
        self._decoder, self._manifest, self._prompter, self._shorter = decoder, manifest, prompter, shorter

    def prepare(
        self,
        generation_config: GenerationConfig | None = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        tokenizer: Any = None,
        **kwargs: Any,
    ) -> tuple[Generation, Run]:
        """Check a call. Returns its empty result, and the function that fills it."""
        chosen = chosen_options(kwargs | {"generation_config": generation_config})
        unset = [name not in chosen and getattr(self.generation_config, name) is None for name in _LENGTHS]
        for name, given in {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}.items():
            require_type(name, given, list | tuple | None, "a list")
        try:
            config, inputs = self._prepare_generation_config(generation_config, **kwargs)
            _refuse_unsupported(config, chosen)
            prompt = self._prompter.prompt(inputs)
            ids, length = prompt.input_ids[None], len(prompt.input_ids)
            self._prepare_special_tokens(config, True, device="cpu")
            config = self._prepare_generated_length(config, *unset, "input_ids", length, ids)
            self._validate_generated_length(config, length, False)
            processors = self._get_logits_processor(
                config, length, ids, prefix_allowed_tokens_fn, logits_processor or [], "cpu", {}
            )
            if inputs.get("attention_mask") is None:
                self._refuse_padding(ids, config)
            ending = self._ending(config, list(stopping_criteria or []), tokenizer or self._prompter.tokenizer)
        except UsageError:
            raise
        except (ValueError, TypeError) as error:
            raise UsageError(f"{first_line(error)}.", "Change that generation option.") from error
        result = Generation(ids, config)

        def run(on_token: Callable[[int], None], reuse: bool) -> None:
            started = time.perf_counter()
            logits = self._decoder.prefill(prompt, reuse)
            result.first_token_seconds = time.perf_counter() - started
            result.finish_reason = self._continue(result, logits, processors, ending, on_token)

        return result, run

    def _refuse_padding(self, ids: Tensor, config: GenerationConfig) -> None:
        """Without a mask, transformers takes the pad token for padding."""
        if not self._prepare_attention_mask_for_generation(ids, config, {}).all():
            raise UsageError(
                f"Padding is not supported: `input_ids` has the pad token {config.pad_token_id}.",
                "Tokenize without padding; or, if the token is meant, pass an `attention_mask` of ones.",
            )

    def _ending(self, config: GenerationConfig, custom: list[Any], tokenizer: Any) -> _Ending:
        """As in transformers, a criterion of the caller's replaces the built-in one of its type."""
        ending = _Ending(config.max_length, config._eos_token_tensor, [])
        for criterion in custom:
            if type(criterion) is MaxLengthCriteria:
                ending.max_length = criterion.max_length
            elif type(criterion) is EosTokenCriteria:
                ending.stop_ids = criterion.eos_token_id
            else:
                ending.criteria.append(criterion)
        others = copy.copy(config)
        others.max_length = others._eos_token_tensor = None
        ending.criteria = self._get_stopping_criteria(others, ending.criteria, tokenizer)
        return ending

    def _continue(
        self, result: Generation, logits: Tensor, processors: Any, ending: _Ending, on_token: Callable[[int], None]
    ) -> FinishReason:
        config, context, started = result.config, self._manifest.limits.context, time.perf_counter()
        length = result.prompt_ids.shape[1]
        sequence = torch.nn.functional.pad(result.prompt_ids, (0, context + 1))  # no reply outgrows the context
        stop_ids = [] if ending.stop_ids is None else ending.stop_ids.flatten().tolist()
        tokens = sequence.numpy()[0]
        while True:
            scores = processors(sequence[:, :length], logits.clone()) if processors else logits
            token = int(torch.multinomial(scores.softmax(-1), 1) if config.do_sample else scores.numpy().argmax())
            tokens[length], length = token, length + 1
            result.token_ids.append(token)
            result.logits += [logits] if config.output_logits else []
            result.scores += [scores] if config.output_scores else []
            result.decode_seconds = time.perf_counter() - started
            on_token(token)
            so_far = tuple(result.scores) if config.return_dict_in_generate and config.output_scores else None
            verdicts = [criterion(sequence[:, :length], so_far) for criterion in ending.criteria]  # each sees each step
            if token in stop_ids or any(verdicts):
                return "stop"
            if length >= ending.max_length:
                return "length"
            if length - result.dropped <= context:
                logits = self._decoder.step(token)
            elif (prompt := self._shortened(result)) is None:
                return "context"
            else:
                logits = self._decoder.prefill(prompt, reuse=True)

    def _shortened(self, result: Generation) -> Prompt | None:
        """A shorter prompt and the reply so far, if those fit."""
        inputs = self._shorter and self._shorter(len(result.token_ids))
        if inputs is None:
            return None
        prompt = self._prompter.prompt(inputs).followed_by(result.token_ids)
        result.dropped = result.prompt_ids.shape[1] - inputs["input_ids"].shape[1]
        return prompt if len(prompt.input_ids) <= self._manifest.limits.context else None
