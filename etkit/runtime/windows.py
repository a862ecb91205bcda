"""Decode one window of a recording into timed phrases."""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, get_args

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from etkit.errors import UsageError, require_type
from etkit.inputs.languages import language_code
from etkit.inputs.sounds import window_features
from etkit.runtime.generation import Generation, Generator
from etkit.runtime.listening import Listener
from etkit.runtime.options import for_reply
from etkit.spec.speech import Speech, SpeechTask

_LATEST_START = 1.0  # seconds into a window, of its first phrase
# Past each probability of "no speech", words count only from this mean log-probability on.
_SURENESS_NEEDED = {0.3: -1.5, 0.6: -0.6}
_SURE_OF_LANGUAGE, _SURE_OF_A_CHANGE = 0.5, 0.85
_KNOWS_TIMESTAMPS = 2e-3  # their probability; fine-tuning without them takes it far lower
_MOST_COMPRESSIBLE = 2.4  # text that shrinks more is a loop
_TOKENS_A_SECOND, _FEWEST_TOKENS = 24, 48  # no speech takes more
_LOOP = 4  # tokens


class Parts(Protocol):
    speech: Speech
    listener: Listener
    processor: Any
    tokenizer: Any
    generation_config: GenerationConfig


@dataclass
class Phrase:
    start: float  # seconds into the window
    end: float
    token_ids: list[int]
    text: str


@dataclass
class Reading:
    phrases: list[Phrase]
    is_looping: bool
    generation: Generation


class WindowReader:
    """`language` is the given one, the first that it is sure of, or else the latest guess."""

    def __init__(
        self, model: Parts, generator: Callable[[GenerationConfig], Generator], language: str | None, task: str | None,
        options: dict[str, Any],
    ) -> None:  # fmt: skip
        if "prompt_ids" in options:
            raise UsageError("`transcribe` takes no `prompt_ids`.", "Pass them to `model.generate()`.")
        self._model, self._speech = model, model.speech
        self._task, self.language = _checked_task(task, model.speech), _checked_language(language, model.speech)
        self._is_given, self._language = bool(self.language), self.language  # of the latest window, once it is sure
        defaults, self._options = for_reply(model.generation_config, [model.speech.end_token], 1, options)
        defaults.suppress_tokens = defaults.begin_suppress_tokens = None  # `Rules` is quicker
        self._generator = generator(defaults)
        self._processors = list(self._options.pop("logits_processor", []))
        self._generate([model.speech.start_token], {}, dry=True)  # a wrong option is answered before any sound is read

    def read(self, samples: np.ndarray, forbid_loops: bool) -> Reading:
        speech, listener, seconds = self._speech, self._model.listener, len(samples) / self._speech.sample_rate
        listener.hear(window_features(self._model.processor, samples))
        opening = listener.logits_after([speech.start_token])[0].softmax(-1).numpy()
        language, is_sure = self._window_language(opening)
        prompt, silence = speech.prompt(language, self._task), opening[speech.no_timestamps_token - 1]
        needed = max((sure for likely, sure in _SURENESS_NEEDED.items() if silence > likely), default=None)
        choice = listener.logits_after(prompt)[0].softmax(-1)
        is_timed = float(choice[speech.no_timestamps_token + 1 :].sum()) > _KNOWS_TIMESTAMPS
        prompt += [] if is_timed else [speech.no_timestamps_token]
        options = {
            "max_new_tokens": round(_FEWEST_TOKENS + _TOKENS_A_SECOND * seconds),
            "logits_processor": [Rules(speech, len(prompt), is_timed), *self._processors],
            "output_scores": needed is not None,
        }
        result = self._generate(prompt, options | ({"no_repeat_ngram_size": _LOOP} if forbid_loops else {}))
        phrases = self._phrases(result.token_ids, seconds)
        text = "".join(phrase.text for phrase in phrases).encode()
        is_looping = result.finish_reason != "stop" or len(text) > _MOST_COMPRESSIBLE * len(zlib.compress(text))
        if needed and (silence > max(_SURENESS_NEEDED) if is_looping else _sureness(result, speech) < needed):
            phrases, is_looping = [], False
        if phrases and not is_looping:
            self.language = self.language if self._language else language
            self._language = language if is_sure else None
        return Reading(phrases, is_looping, result)

    def _window_language(self, opening: np.ndarray) -> tuple[str | None, bool]:
        """And whether it is sure. Told the wrong one, a model translates; but short sounds mislead its detection."""
        if self._is_given:
            return self._language, True
        likeliest = self._model.listener.likeliest_language()
        chance = opening[self._speech.languages[str(likeliest)]]
        if self._language:
            return likeliest if chance > _SURE_OF_A_CHANGE else self._language, True
        return likeliest, chance > _SURE_OF_LANGUAGE

    def shortened(self, phrase: Phrase, count: int) -> Phrase:
        return self._phrase(phrase.start, phrase.end, phrase.token_ids[:count])

    def _phrase(self, start: float, end: float, ids: list[int]) -> Phrase:
        return Phrase(start, end, ids, self._model.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _generate(self, prompt: list[int], options: dict[str, Any], dry: bool = False) -> Generation:
        ids = torch.tensor([prompt])
        result, run = self._generator.prepare(
            input_ids=ids, attention_mask=torch.ones_like(ids), **self._options | options
        )
        if not dry:
            run(lambda token: None, True)
        return result

    def _phrases(self, tokens: list[int], seconds: float) -> list[Phrase]:
        """Each run of words lies between the timestamps around it, or else the window's ends."""
        speech, phrases, start = self._speech, [], 0.0
        said = [token for token in tokens if token != speech.end_token]
        for is_time, run in itertools.groupby(said, lambda token: token > speech.no_timestamps_token):
            ids = list(run)
            if not is_time:
                phrases.append(self._phrase(start, seconds, ids))
                continue
            times = [(token - speech.no_timestamps_token - 1) * speech.seconds_per_timestamp for token in ids]
            if phrases:
                phrases[-1].end = min(times[0], seconds)
            start = min(times[-1], seconds)
        return [phrase for phrase in phrases if any(map(str.isalnum, phrase.text))]


def _sureness(result: Generation, speech: Speech) -> float:
    """The mean log-probability of its words' tokens."""
    pairs = zip(result.scores, result.token_ids, strict=True)
    logs = [float(scores.log_softmax(-1)[0, token]) for scores, token in pairs if token < speech.end_token]
    return sum(logs) / max(len(logs), 1)


def _checked_task(task: Any, speech: Speech) -> SpeechTask:
    if task not in (None, *get_args(SpeechTask)):
        raise UsageError(f"There is no task {task!r}.", "Pass 'transcribe' or 'translate'.")
    if task == "translate" and not speech.languages:
        raise UsageError("This model knows only English, and can't translate.", "Export a multilingual one.")
    return task or speech.task


def _checked_language(language: str | None, speech: Speech) -> str | None:
    require_type("language", language, str | None, "a code such as 'en'")
    if language and language.strip().lower() != "auto":
        return language_code(language, speech.languages or ["en"])
    return speech.language if speech.languages else "en"


class Rules:
    """Bars the tokens that are no speech. Timestamps rise, and one stands on each side of a phrase.

    It is a logits processor, in NumPy: transformers' own take half as long again as the decoder does.
    """

    def __init__(self, speech: Speech, prompt_length: int, is_timed: bool) -> None:
        self._speech, self._prompt_length, self._is_timed = speech, prompt_length, is_timed
        self._zero = speech.no_timestamps_token + 1  # the timestamp of a window's start
        self._barred = np.array([*speech.suppressed, *range(speech.end_token + 1, self._zero)])

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        row, said = scores.numpy()[0], ids.numpy()[0, self._prompt_length :]
        row[self._barred] = -np.inf
        if not self._is_timed:
            row[self._zero :] = -np.inf
        elif len(said):
            self._pair_timestamps(row, said)
        else:
            row[: self._zero] = row[
                self._zero + 1 + round(_LATEST_START / self._speech.seconds_per_timestamp) :
            ] = -np.inf
        return scores

    def _pair_timestamps(self, row: np.ndarray, said: np.ndarray) -> None:
        times, is_time = row[self._zero :], said >= self._zero
        latest = said[is_time].max(initial=self._zero) - self._zero
        if not is_time[-1]:  # within a phrase
            times[: latest + 1] = -np.inf
        elif len(said) == 1 or is_time[-2]:  # a phrase has begun
            times[:] = -np.inf
        else:  # a phrase has ended
            times[:latest] = row[: self._speech.end_token] = -np.inf
        if np.logaddexp.reduce(times) > row[: self._zero].max():  # the probability of a time is spread over many
            row[: self._zero] = -np.inf
