"""A loaded bundle."""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch
import transformers
from transformers import GenerationConfig
from transformers.generation import GenerateDecoderOnlyOutput

from etkit.errors import BundleError, UsageError, require_type
from etkit.inputs.messages import Inputs, Message, as_list
from etkit.inputs.prompts import Prompter
from etkit.quiet import quiet
from etkit.runtime.decoder import Decoder
from etkit.runtime.generation import FinishReason, Generator
from etkit.runtime.options import for_reply
from etkit.runtime.programs import open_programs
from etkit.runtime.streaming import TextStream, UpToAStop
from etkit.spec.manifest import open_bundle

OnText = Callable[[str], None] | None


class Timings(TypedDict):
    first_token_seconds: float
    decode_tokens_per_second: float
    total_seconds: float


@dataclass
class Reply:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    timings: Timings


def load(bundle: str | Path) -> "Model":
    """Open a bundle's folder. Nothing is ever downloaded.

    A .pte bundle runs no code of its own. Loading a pt2 bundle can run pickled code: load only those that you trust.
    """
    require_type("bundle", bundle, str | os.PathLike, "the path of a bundle's folder")
    return Model(Path(bundle).expanduser())


class Model:
    """A bundle that generates as its transformers model does. It has one cache, so calls from threads take turns."""

    def __init__(self, folder: Path) -> None:
        self.manifest = open_bundle(folder)
        self.programs = open_programs(folder, self.manifest)
        self.decoder = Decoder(self.programs, self.manifest)
        with quiet():
            self.processor = _load_processor(folder, self.manifest.processor_class)
            self.generation_config = GenerationConfig.from_pretrained(folder)
        self.prompter = Prompter(self.processor, self.manifest.media, self.manifest.limits.context)
        self.tokenizer = self.prompter.tokenizer
        self._lock, self._is_generating = threading.RLock(), False

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' `generate()`, for one sequence."""
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            require_type("streamer", streamer, (), "one of transformers' streamers")
        kwargs |= {} if inputs is None else {"input_ids": inputs}
        with self._generating():
            result, run = self._generator(self.generation_config).prepare(generation_config, **kwargs)
            if streamer is not None:
                streamer.put(result.prompt_ids)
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

    def reply(
        self, inputs: Inputs, on_text: OnText = None, *, reuse: bool = False, longest: int = 256, **options: Any
    ) -> Reply:
        """Generate text: greedily, and up to `longest` tokens, unless `options` say otherwise.

        Ctrl-C ends the reply, and returns what there is.
        """
        require_type("on_text", on_text, Callable | None, "a function that takes each piece of text")
        defaults, options = for_reply(self.generation_config, list(self.manifest.stop_tokens), longest, options)
        stops = self.manifest.stop_texts
        shown = UpToAStop(stops, on_text or (lambda piece: None))
        stream = TextStream(self.tokenizer, self._hidden_tokens(), shown.add)
        if stops:
            options["stopping_criteria"] = [*as_list(options.get("stopping_criteria")), lambda *_: shown.has_stopped]
        with self._generating():
            with quiet():
                result, run = self._generator(defaults).prepare(**inputs, **options)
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
        return Reply(text, result.token_ids, result.finish_reason, result.prompt_ids.shape[1], timings)

    def transcribe(self, audio: Any, language: str | None = None, on_text: OnText = None, **options: Any) -> Reply:
        """A recording's words. The reply may fill the rest of the context."""
        with self._lock:
            inputs = self.prompter.transcription(audio, language)
            return self.reply(inputs, on_text, longest=self.manifest.limits.context, **options)

    def chat(self, system: str | None = None) -> "Chat":
        require_type("system", system, str | None, "the system message's text")
        return Chat(self, system)

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        """Another thread waits here. A call from within this one, such as from `on_text`, never could go on."""
        with self._lock:
            if self._is_generating:
                raise UsageError(
                    "This model is in the middle of a reply, and has only one cache.",
                    "Make the call once that reply has ended, or load the bundle a second time.",
                )
            self._is_generating = True
            try:
                with self.programs.threads(), torch.no_grad():
                    yield
            finally:
                self._is_generating = False

    def _hidden_tokens(self) -> set[int | None]:
        """Those that end or pad a text; and a placeholder, which in a later prompt would ask for media."""
        tokenizer, placeholders = self.tokenizer, (medium.placeholder_id for medium in self.manifest.media)
        framing = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        return {*self.manifest.stop_tokens, *framing, *placeholders}

    def _generator(self, defaults: GenerationConfig) -> Generator:
        return Generator(self.decoder, self.manifest, defaults, self.prompter)


class Chat:
    """A conversation. Each turn is templated with its whole history, and only what the cache lacks is computed."""

    def __init__(self, model: Model, system: str | None = None) -> None:
        self._model = model
        self.messages = [Message("system", system)] if system else []

    def send(
        self, text: str, images: Sequence[Any] = (), audio: Sequence[Any] = (), on_text: OnText = None, **options: Any
    ) -> Reply:
        """Add a turn and its reply. A turn that fails, or ends before any text, leaves the conversation as it was."""
        require_type("text", text, str, "the message's text")
        images, audio = as_list(images), as_list(audio)
        if not (text.strip() or images or audio):
            raise UsageError("The prompt is empty.", "Give some text.")
        prompter = self._model.prompter
        with self._model._lock:
            turn = Message("user", text, prompter.read(images, audio))
            with quiet():
                inputs = prompter.chat([*self.messages, turn])
            reply = self._model.reply(inputs, on_text, reuse=True, **options)
            if reply.text:
                # A template writes the space before a reply by itself.
                said = (prompter.has_template and reply.text.lstrip(" ")) or reply.text
                self.messages += [turn, Message("assistant", said)]
        return reply


def _load_processor(folder: Path, class_name: str) -> Any:
    """By the name of one of transformers' own classes, so that no file of the bundle can name code to run."""
    loader: Any = getattr(transformers, class_name, None)
    bases = {base.__name__ for base in loader.__mro__} if isinstance(loader, type) else set()
    if not bases & {"PreTrainedTokenizerBase", "ProcessorMixin"}:
        raise BundleError(
            f"{folder} needs the class {class_name}, which this transformers doesn't have.", "Upgrade etkit."
        )
    return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
