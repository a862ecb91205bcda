"""A loaded bundle."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import GenerationConfig
from transformers.generation import GenerateDecoderOnlyOutput

from etkit.bundle.manifest import open_bundle
from etkit.errors import BundleError, UsageError
from etkit.quiet import quiet
from etkit.runtime.decoder import Decoder
from etkit.runtime.generation import Generator
from etkit.runtime.programs import Programs
from etkit.runtime.prompts import Inputs, Message, Prompter
from etkit.runtime.streaming import TextStream, decode

OnText = Callable[[str], None] | None
DEFAULT_NEW_TOKENS = 256


@dataclass
class Reply:
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "context" or "interrupted"
    prompt_tokens: int
    timings: dict[str, float]


def load(bundle: str | Path) -> "Model":
    """Open a bundle's folder. Nothing is ever downloaded.

    A .pte bundle runs no code of its own. Loading a pt2 bundle can run pickled code: load only those that you trust.
    """
    return Model(Path(bundle).expanduser())


class Model:
    """A bundle that generates as its transformers model does. It has one cache, so use it from one thread."""

    def __init__(self, folder: Path) -> None:
        self.manifest = open_bundle(folder)
        self.programs = Programs(folder, self.manifest)
        self.decoder = Decoder(self.programs, self.manifest)
        with quiet():
            self.processor = _load_processor(folder, self.manifest.processor_class)
            self.generation_config = GenerationConfig.from_pretrained(folder)
        self.prompter = Prompter(self.processor, self.manifest.media, self.manifest.limits.context)
        self.tokenizer = self.prompter.tokenizer

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' `generate()`, for one sequence."""
        result, run = self._generator().prepare(
            generation_config, **kwargs, **({} if inputs is None else {"input_ids": inputs})
        )
        if streamer is not None:
            streamer.put(result.prompt_ids)
        with self.programs.threads(), torch.no_grad():
            run(lambda token: None if streamer is None else streamer.put(torch.tensor([token])), False)
        if streamer is not None:
            streamer.end()
        if result.finish_reason == "context":
            warnings.warn(
                f"Generation stopped early: the bundle's context of {self.manifest.limits.context} is full.",
                stacklevel=2,
            )
        sequences: Any = torch.cat([result.prompt_ids, torch.tensor([result.token_ids])], dim=1)
        if not result.config.return_dict_in_generate:
            return sequences
        outputs: dict[str, Any] = {"scores": tuple(result.scores) or None, "logits": tuple(result.logits) or None}
        return GenerateDecoderOnlyOutput(sequences=sequences, **outputs)

    def reply(self, inputs: Inputs, on_text: OnText = None, *, reuse: bool = False, **options: Any) -> Reply:
        """Generate text: greedily unless `options` say otherwise. Ctrl-C ends the reply, and returns what there is."""
        with quiet():
            result, run = self._generator().prepare(
                **inputs, **{"do_sample": False, "max_new_tokens": DEFAULT_NEW_TOKENS} | options
            )
        stream = TextStream(self.tokenizer, on_text or (lambda piece: None))
        started = time.perf_counter()
        try:
            with self.programs.threads(), torch.no_grad():
                run(stream.add if on_text else lambda token: None, reuse)
        except KeyboardInterrupt:
            result.finish_reason = "interrupted"
        stream.close()
        timings = {
            "first_token_seconds": result.first_token_seconds,
            "decode_tokens_per_second": (len(result.token_ids) - 1) / result.decode_seconds
            if len(result.token_ids) > 1
            else 0.0,
            "total_seconds": time.perf_counter() - started,
        }
        return Reply(
            decode(self.tokenizer, result.token_ids),
            result.token_ids,
            result.finish_reason,
            result.prompt_ids.shape[1],
            timings,
        )

    def transcribe(self, audio: Any, language: str | None = None, on_text: OnText = None, **options: Any) -> Reply:
        """A recording's words. The reply may fill the rest of the context."""
        [clip] = self.prompter.read(audio=[audio])
        options = {"max_new_tokens": self.manifest.limits.context} | options
        return self.reply(self.prompter.transcription(clip, language), on_text, **options)

    def chat(self, system: str | None = None) -> "Chat":
        return Chat(self, system)

    def _generator(self) -> Generator:
        return Generator(self.decoder, self.manifest, self.generation_config, self.tokenizer)


class Chat:
    """A conversation. Each turn is templated with its whole history, and only what the cache lacks is computed."""

    def __init__(self, model: Model, system: str | None = None) -> None:
        self._model = model
        self.messages = [Message("system", system)] if system else []

    def send(
        self, text: str, images: Sequence[Any] = (), audio: Sequence[Any] = (), on_text: OnText = None, **options: Any
    ) -> Reply:
        """Add a turn and its reply. A turn that fails, or ends before any text, leaves the conversation as it was."""
        if not (text.strip() or len(images) or len(audio)):
            raise UsageError("The prompt is empty.", "Give some text.")
        prompter = self._model.prompter
        turn = Message("user", text, prompter.read(images, audio))
        with quiet():
            inputs = prompter.chat([*self.messages, turn])
        reply = self._model.reply(inputs, on_text, reuse=True, **options)
        if reply.text:
            # A template writes the space before a reply by itself.
            self.messages += [
                turn,
                Message("assistant", (prompter.has_template and reply.text.lstrip(" ")) or reply.text),
            ]
        return reply


def _load_processor(folder: Path, class_name: str) -> Any:
    """By the name of one of transformers' own classes, so that no file of the bundle can name code to run."""
    loader: Any = getattr(transformers, class_name, None)
    if not isinstance(loader, type) or not any(
        base.__name__ in ("PreTrainedTokenizerBase", "ProcessorMixin") for base in loader.__mro__
    ):
        raise BundleError(
            f"{folder} needs the class {class_name}, which this transformers doesn't have.", "Upgrade etkit."
        )
    return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)  # type: ignore[attr-defined]
