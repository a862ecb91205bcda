"""transformers' greedy and sampling loop, around a bundle's decoder."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig

from etkit.bundle.manifest import Manifest
from etkit.errors import UsageError, first_line
from etkit.runtime.decoder import Decoder
from etkit.runtime.stitching import read_prompt

# Options of generate() that a bundle can't honour, with the value that switches each off.
_UNSUPPORTED = {
    "num_beams": 1, "num_return_sequences": 1, "guidance_scale": 1, "penalty_alpha": 0, "dola_layers": None,
    "constraints": None, "force_words_ids": None, "prompt_lookup_num_tokens": None, "assistant_early_exit": None,
    "token_healing": False, "output_attentions": False, "output_hidden_states": False,
}  # fmt: skip


@dataclass
class Generation:
    """A reply as it grows."""

    prompt_ids: Tensor
    config: GenerationConfig
    token_ids: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    scores: list[Tensor] = field(default_factory=list)
    finish_reason: str = "interrupted"  # or "stop", "length", "context"
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0


class Generator(GenerationMixin):
    """Borrows transformers' reading of options, its logits processors and its stopping criteria."""

    def __init__(self, decoder: Decoder, manifest: Manifest, defaults: GenerationConfig, tokenizer: Any) -> None:
        self.config = PreTrainedConfig(vocab_size=manifest.vocab_size)
        self.generation_config = defaults
        self._decoder, self._manifest, self._tokenizer = decoder, manifest, tokenizer

    def prepare(
        self,
        generation_config: GenerationConfig | None = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        tokenizer: Any = None,
        **kwargs: Any,
    ) -> tuple[Generation, Callable[[Callable[[int], None], bool], None]]:
        """Check a call. Returns its empty result, and the function of `on_token` and `reuse` that fills it."""
        sources = [kwargs, *(config.to_dict() for config in (generation_config, self.generation_config) if config)]
        unset = [all(source.get(name) is None for source in sources) for name in ("max_length", "min_length")]
        try:
            config, inputs = self._prepare_generation_config(generation_config, **kwargs)
            for name, off in _UNSUPPORTED.items():
                if getattr(config, name, None) not in (None, off):
                    raise UsageError(
                        f"`{name}` is not supported.", "A bundle generates one sequence, greedily or by sampling."
                    )
            prompt = read_prompt(inputs, self._manifest.media)
            ids, length = prompt.input_ids[None], len(prompt.input_ids)
            self._prepare_special_tokens(config, True, device="cpu")
            config = self._prepare_generated_length(config, *unset, "input_ids", length, ids)
            self._validate_generated_length(config, length, False)
            processors = self._get_logits_processor(
                config, length, ids, prefix_allowed_tokens_fn, logits_processor or [], "cpu", {}
            )
            # The length and the stop tokens are compared as ints: as tensors they would slow a small model down.
            others = copy.copy(config)
            others.max_length = others._eos_token_tensor = None
            criteria = self._get_stopping_criteria(others, stopping_criteria or [], tokenizer or self._tokenizer)
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"{first_line(error)}.", "Change that generation option.") from error
        result = Generation(ids, config)

        def run(on_token: Callable[[int], None], reuse: bool) -> None:
            started = time.perf_counter()
            logits = self._decoder.prefill(prompt, reuse)
            result.first_token_seconds = time.perf_counter() - started
            self._continue(result, logits, processors, criteria, on_token)

        return result, run

    def _continue(
        self, result: Generation, logits: Tensor, processors: Any, criteria: Any, on_token: Callable[[int], None]
    ) -> None:
        config, context, started = result.config, self._manifest.limits.context, time.perf_counter()
        length = result.prompt_ids.shape[1]
        sequence = torch.nn.functional.pad(result.prompt_ids, (0, context + 1 - length))
        stop_ids = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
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
            is_stop = token in stop_ids or any(
                rule(sequence[:, :length], tuple(result.scores) or None) for rule in criteria
            )
            if is_stop or length >= config.max_length or length > context:
                result.finish_reason = "stop" if is_stop else "length" if length >= config.max_length else "context"
                return
            logits = self._decoder.step(token)
