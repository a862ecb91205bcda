"""A speech recognizer's bundle."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from etkit.errors import require_type
from etkit.inputs.prompts import Prompter
from etkit.inputs.sounds import Recording
from etkit.quiet import quiet
from etkit.runtime.generation import Generator
from etkit.runtime.listening import Listener
from etkit.runtime.loaded import Loaded
from etkit.runtime.replies import OnText, Transcript
from etkit.runtime.transcription import Transcription
from etkit.runtime.windows import WindowReader


class Recognizer(Loaded):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        assert self.manifest.speech is not None
        self.speech, self.listener = self.manifest.speech, Listener(self.programs, self.manifest)
        with quiet():
            self.generation_config = GenerationConfig.from_pretrained(folder)
        self._folder, self._prompter = folder, Prompter(self.processor, [], self.manifest.limits.context)

    def generate(
        self, input_features: Any = None, generation_config: GenerationConfig | None = None, **kwargs: Any
    ) -> Any:
        """transformers' `generate()`, for one recording."""
        from etkit.runtime.whisper_generation import WhisperGenerator

        with self.running():
            generator = WhisperGenerator(self._folder, self.listener, self._generator(self.generation_config))
            return generator.checked_generate(input_features, generation_config, **kwargs)

    def transcribe(
        self, audio: Any, language: str | None = None, on_text: OnText = None, task: str | None = None, **options: Any
    ) -> Transcript:
        """The words of a recording of any length; or with the task "translate", their English.

        `on_text` gets each segment's text. Ctrl-C ends the transcript, and returns what there is.
        """
        require_type("on_text", on_text, Callable | None, "a function that takes each piece of text")
        limit = options.pop("max_new_tokens", None)
        require_type("max_new_tokens", limit, int | None, "a whole number")
        with self.running(), quiet():
            reader = WindowReader(self, self._generator, language, task, options)
            recording = Recording(audio, self.speech.sample_rate)
            return Transcription(reader, recording, self.speech, on_text, limit).run()

    def _generator(self, defaults: GenerationConfig) -> Generator:
        return Generator(self.listener.decoder, self.manifest, defaults, self._prompter)
