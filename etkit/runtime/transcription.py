"""Go through a recording of any length, a window at a time.

Each window ends in a pause, so no word is cut and none is heard twice. Stretches without sound are never decoded.
"""

import contextlib
import time

import numpy as np

from etkit.inputs.pauses import Sound
from etkit.inputs.sounds import Recording
from etkit.progress import stage
from etkit.runtime.replies import OnText, Segment, Timings, Transcript
from etkit.runtime.windows import Phrase, Reading, WindowReader
from etkit.spec.speech import Speech

# In seconds.
_LEAD = 0.3  # of silence that is kept before a sound
_SHORTEST_WINDOW = 4.0  # of those that were halved
_SLACK = 0.6  # by which a timestamp may be off
_UNHEARD = 0.8  # of sound outside all phrases: the model has passed over something
_SLOWEST_TOKEN, _SPARE = 0.5, 2.0  # of sound that a phrase may span: for each token, and beyond that
_LEAST_SOUND = 0.1  # in a phrase
_BETWEEN_LINES = 5  # of progress in a pipe


class Transcription:
    def __init__(
        self, reader: WindowReader, recording: Recording, speech: Speech, on_text: OnText, limit: int | None
    ) -> None:
        self._reader, self._recording, self._on_text, self._limit = reader, recording, on_text, limit
        self._rate, self._window = speech.sample_rate, speech.window
        timings = Timings(first_token_seconds=0.0, decode_tokens_per_second=0.0, total_seconds=0.0)
        self._result = Transcript("", [], "stop", 0, timings, [], None)
        self._texts: list[str] = []
        self._decoded, self._decode_seconds, self._started = 0, 0.0, time.perf_counter()

    def run(self) -> Transcript:
        result, recording = self._result, self._recording
        is_long = len(recording.ahead(self._window + 1)) > self._window
        shown = stage("Transcribing", recording.seconds, _BETWEEN_LINES) if is_long else contextlib.nullcontext(None)
        try:
            with shown as advance:
                while result.finish_reason == "stop" and len(recording.ahead(1)):
                    used = self._next_window()
                    recording.skip(used)
                    if advance:
                        advance(used / self._rate)
        except KeyboardInterrupt:
            result.finish_reason = "interrupted"
        result.text, result.language = "".join(self._texts), self._reader.language if self._texts else None
        result.timings["decode_tokens_per_second"] = self._decoded / self._decode_seconds if self._decoded else 0.0
        result.timings["total_seconds"] = time.perf_counter() - self._started
        return result

    def _next_window(self) -> int:
        """Returns how many samples are done with."""
        ahead = self._recording.ahead(self._window + 1)
        samples, is_last = ahead[: self._window], len(ahead) <= self._window
        sound, seconds = Sound(samples, self._rate), len(samples) / self._rate
        start = sound.start()
        if start is None:
            return len(samples) if is_last else self._samples(seconds - 2 * _LEAD)
        if start > 2 * _LEAD:
            return self._samples(start - _LEAD)
        end = seconds if is_last else sound.pause(seconds * 0.75, seconds - _LEAD)
        phrases, end = self._read(samples, sound, end)
        phrases, end = _up_to_a_gap(phrases, sound, end)
        for phrase in phrases:
            phrase.start, phrase.end = sound.narrowed(phrase.start, phrase.end, _LEAD)
            self._add(phrase)
        return self._samples(end)

    def _samples(self, seconds: float) -> int:
        return max(1, round(seconds * self._rate))

    def _read(self, samples: np.ndarray, sound: Sound, end: float) -> tuple[list[Phrase], float]:
        """The phrases up to `end`; or, where the model loops or leaves words out, up to an earlier pause."""
        while True:
            reading = self._reading(samples, end, forbid_loops=False)
            is_doubtful = reading.is_looping or any(_is_sparse(phrase, sound) for phrase in reading.phrases)
            if not is_doubtful or end < 2 * _SHORTEST_WINDOW:
                break
            end = sound.pause(end * 0.35, end * 0.65)
        if reading.generation.finish_reason != "stop" and reading.is_looping:
            reading = self._reading(samples, end, forbid_loops=True)
        return [phrase for phrase in reading.phrases if _has_sound(phrase, sound)], end

    def _reading(self, samples: np.ndarray, end: float, forbid_loops: bool) -> Reading:
        reading = self._reader.read(samples[: self._samples(end)], forbid_loops)
        generation, timings = reading.generation, self._result.timings
        if not timings["first_token_seconds"]:
            timings["first_token_seconds"] = time.perf_counter() - self._started - generation.decode_seconds
        self._result.prompt_tokens += generation.prompt_ids.shape[1]
        self._decoded += len(generation.token_ids) - 1
        self._decode_seconds += generation.decode_seconds
        return reading

    def _add(self, phrase: Phrase) -> None:
        result, offset = self._result, self._recording.position / self._rate
        if self._limit is not None and len(result.token_ids) + len(phrase.token_ids) > self._limit:
            result.finish_reason = "length"
            phrase = self._reader.shortened(phrase, self._limit - len(result.token_ids))
        if not phrase.token_ids:
            return
        result.token_ids += phrase.token_ids
        start, end = (round(offset + seconds, 2) for seconds in (phrase.start, phrase.end))
        if result.segments:  # a timestamp can lie past the pause at which the next window starts
            result.segments[-1].end = max(min(result.segments[-1].end, start), result.segments[-1].start)
        result.segments.append(Segment(start, end, phrase.text.strip()))
        self._texts.append(phrase.text if self._texts else phrase.text.lstrip())
        if self._on_text:
            self._on_text(self._texts[-1])


def _is_sparse(phrase: Phrase, sound: Sound) -> bool:
    """It spans more sound than its words can have taken."""
    return sound.heard(phrase.start, phrase.end) > _SPARE + _SLOWEST_TOKEN * len(phrase.token_ids)


def _has_sound(phrase: Phrase, sound: Sound) -> bool:
    """In the silence after speech, a model likes to add a few words. They start where the last real ones end."""
    inset = min(_LEAD, (phrase.end - phrase.start) / 2)
    return sound.heard(phrase.start + inset, phrase.end) >= _LEAST_SOUND


def _up_to_a_gap(phrases: list[Phrase], sound: Sound, end: float) -> tuple[list[Phrase], float]:
    """A model may pass over a sentence, or stop early. The next window then starts there."""
    following = [*(phrase.start for phrase in phrases[1:]), end]
    for count, (phrase, next_start) in enumerate(zip(phrases, following, strict=False), 1):
        if sound.heard(phrase.end + _SLACK, next_start) >= _UNHEARD:
            return phrases[:count], sound.pause(max(phrase.end - _SLACK, _SLACK), phrase.end + _SLACK)
    return phrases, end
