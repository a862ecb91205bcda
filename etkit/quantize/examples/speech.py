"""A speech recognizer's examples: recordings with their transcripts."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etkit.capture.families.base import Recognizer
from etkit.capture.methods import Methods
from etkit.capture.speech import trace_for_all_positions
from etkit.errors import UsageError
from etkit.graph import sweep
from etkit.graph.ir import Graph
from etkit.inputs import synthetic
from etkit.inputs.languages import language_code
from etkit.inputs.records import records_in
from etkit.inputs.sounds import read_audio, window_features
from etkit.quantize import samples
from etkit.quantize.examples.base import Course, Examples
from etkit.spec.speech import ENCODER

_MOST_RECORDINGS = 48
_LENGTH, _SURVEYED_LENGTH = 128, 32
_FORM = 'Write one JSON object a line: {"audio": FILE, "text": TRANSCRIPT}, and "language" unless it is English.'

Sample = tuple[np.ndarray, str, str | None]  # a window of sound, its words, and their language


class Recordings(Examples):
    needs_groups = True  # the built-in sounds are not speech

    def __init__(self, family: Recognizer, methods: Methods) -> None:
        assert methods.speech is not None
        self._family, self._methods, self._speech = family, methods, methods.speech

    def for_survey(self) -> dict[str, Sequence[Sequence[sweep.Inputs]]]:
        sound, text, language = next(self._built_in())
        features = self._features(sound)
        [[encoded]] = sweep.sweep(self._methods.encoders[ENCODER], [[[features]]])
        tokens = self._ids(text, language)[:, :_SURVEYED_LENGTH].split(1, 1)
        calls = [[token, torch.tensor([position]), encoded] for position, token in enumerate(tokens)]
        return {self._methods.main_name: [calls], ENCODER: [[[features]]]}

    def courses(self, rewrite: Callable[[Graph], None]) -> Iterator[Course]:
        file, encoder = self._family.recipe.calibration, self._methods.encoders[ENCODER]
        given = records_in(Path(file).expanduser(), self._sample, _FORM) if file else self._built_in()
        chosen = list(itertools.islice(given, _MOST_RECORDINGS))
        ids = [self._ids(text, language) for _, text, language in chosen]
        if file:
            samples.require_enough(file, sum(own.shape[1] for own in ids), wanted="some dozens of recordings")
        windows = [[self._features(sound)] for sound, _, _ in chosen]
        yield Course(encoder, lambda: windows, "the encoder")

        def decoder_calls() -> list[sweep.Inputs]:
            encoded = [sweep.sweep(encoder, [[window]])[0][0] for window in windows]
            return [[own, torch.arange(own.shape[1]), heard] for own, heard in zip(ids, encoded, strict=True)]

        graph = trace_for_all_positions(self._family, encoder.outputs[0].type, self._methods.limits.context)
        rewrite(graph)
        yield Course(graph, decoder_calls)

    def _features(self, sound: np.ndarray) -> Tensor:
        return window_features(self._family.processor, sound)

    def _ids(self, text: str, language: str | None) -> Tensor:
        speech = self._speech
        prompt = speech.prompt(language or speech.language or "en", speech.task)
        words = self._family.processor.tokenizer.encode(f" {text.strip()}", add_special_tokens=False)
        ids = [*prompt, speech.no_timestamps_token, *words]
        return torch.tensor([ids[: min(_LENGTH, self._methods.limits.context)]])

    def _built_in(self) -> Iterator[Sample]:
        for seed, turns in enumerate(samples.built_in_texts()):
            seconds = self._speech.window_seconds * (4 - seed % 4) / 4
            yield synthetic.sound(seed, seconds, self._speech.sample_rate), " ".join(turns), None

    def _sample(self, record: Any, folder: Path) -> Sample:
        speech, language = self._speech, record.get("language")
        if not isinstance(record["text"], str):
            raise UsageError("`text` is not a string.", _FORM)
        sound = read_audio(folder / record["audio"], speech.sample_rate, speech.window_seconds)
        return sound, record["text"], language and language_code(language, speech.languages or ["en"])
