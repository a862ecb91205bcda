"""A language model's bundle."""

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation import GenerateDecoderOnlyOutput

from etkit.errors import UsageError, require_type
from etkit.inputs.dialect import Dialect
from etkit.inputs.messages import Inputs, as_list
from etkit.inputs.prompts import Prompter
from etkit.quiet import quiet
from etkit.runtime.chat import Chat
from etkit.runtime.decoder import Decoder
from etkit.runtime.generation import Generator, Shorter, run_with_streamer
from etkit.runtime.loaded import Loaded
from etkit.runtime.options import for_reply
from etkit.runtime.replies import OnText, Reply, Timings
from etkit.runtime.streaming import TextStream, UpToAStop
from etkit.spec.media import placeholder_ids
from etkit.spec.tasks import wrong_verb


class Model(Loaded):
    """A language model's bundle, which generates as its transformers model does."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.decoder = Decoder(self.programs, self.manifest)
        with quiet():
            self.generation_config = GenerationConfig.from_pretrained(folder)
        self.prompter = Prompter(self.processor, self.manifest.media, self.manifest.limits.context)
        turn_ends = [*self.manifest.stop_tokens.values(), *self.manifest.stop_texts]
        self.dialect = Dialect(self.prompter, self.manifest.source.model_type, turn_ends)

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' `generate()`, for one sequence."""
        kwargs |= {} if inputs is None else {"input_ids": inputs}
        with self.running():
            result, run = self._generator(self.generation_config).prepare(generation_config, **kwargs)
            run_with_streamer(result, run, streamer, reuse=False)
        if result.finish_reason == "context":
            warnings.warn(
                f"Generation stopped early: the bundle's context of {self.manifest.limits.context} is full.",
                stacklevel=2,
            )
        return result.output(GenerateDecoderOnlyOutput)

    def reply(
        self, inputs: Inputs, on_text: OnText = None, *, reuse: bool = False, longest: int = 256,
        shorter: Shorter | None = None, stop_texts: Sequence[str] | None = None, **options: Any,
    ) -> Reply:  # fmt: skip
        """Generate text: greedily, and up to `longest` tokens, unless `options` say otherwise.

        Ctrl-C ends the reply, and returns what there is. `stop_texts` take the place of the bundle's.
        """
        require_type("on_text", on_text, Callable | None, "a function that takes each piece of text")
        defaults, options = for_reply(self.generation_config, list(self.manifest.stop_tokens), longest, options)
        stops = self.manifest.stop_texts if stop_texts is None else stop_texts
        if stop_texts is not None:
            defaults.stop_strings = None
        shown = UpToAStop(stops, on_text or (lambda piece: None))
        stream = TextStream(self.tokenizer, self._hidden_tokens(), shown.add)
        if stops:
            options["stopping_criteria"] = [*as_list(options.get("stopping_criteria")), lambda *_: shown.has_stopped]
        with self.running():
            with quiet():
                result, run = self._generator(defaults, shorter).prepare(**inputs, **options)
            started = time.perf_counter()
            try:
                run(stream.add if on_text or stops else lambda token: None, reuse)
            except KeyboardInterrupt:
                result.finish_reason = "interrupted"
            stream.close()
            shown.close()
            text, decoded = shown.cut(stream.decode(result.token_ids)), len(result.token_ids) - 1
        timings: Timings = {
            "first_token_seconds": result.first_token_seconds,
            "decode_tokens_per_second": decoded / result.decode_seconds if decoded > 0 else 0.0,
            "total_seconds": time.perf_counter() - started,
        }
        return Reply(text, result.token_ids, result.finish_reason, result.prompt_tokens, timings)

    def transcribe(
        self, audio: Any, language: str | None = None, on_text: OnText = None, task: str | None = None, **options: Any
    ) -> Reply:
        """A recording's words. The reply may fill the rest of the context."""
        if not any(medium.audio for medium in self.manifest.media):
            raise wrong_verb(self.manifest.task, "transcribe")
        if task not in (None, "transcribe"):
            raise UsageError(
                f"This bundle is a language model, and has no task '{task}'.",
                "Ask for that in words, with `etkit generate --audio` or `model.chat()`.",
            )
        with self.lock:
            inputs = self.prompter.transcription(audio, language)
            return self.reply(inputs, on_text, longest=self.manifest.limits.context, **options)

    def chat(self, system: str | None = None, tools: Sequence[Any] | None = None, thinking: bool | None = None) -> Chat:
        """`tools` are functions or JSON schemas. Without `thinking`, the model's template decides."""
        return Chat(self, system, tools, thinking)

    @functools.cached_property
    def vocabulary(self) -> Any:
        """For replies that follow a schema."""
        from etkit.runtime.schemas import vocabulary_of

        return vocabulary_of(self.prompter.adapter, self.manifest.vocab_size, list(self.manifest.stop_tokens))

    def _hidden_tokens(self) -> set[int | None]:
        """Those that end or pad a text; and a placeholder, which in a later prompt would ask for media."""
        tokenizer, placeholders = self.tokenizer, placeholder_ids(self.manifest.media)
        framing = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        return {*self.manifest.stop_tokens, *framing, *placeholders}

    def _generator(self, defaults: GenerationConfig, shorter: Shorter | None = None) -> Generator:
        return Generator(self.decoder, self.manifest, defaults, self.prompter, shorter)
