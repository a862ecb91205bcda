"""Where a stretch of audio has sound that could be speech, and where it pauses. Times are in seconds."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_FRAME = 0.02
_BANDS, _BINS = 10, 8  # from 100 Hz up, in bins of 50 Hz
_QUIETEST = 1e-7  # a bin's power in 16-bit dither
_SYLLABLE, _SURROUNDINGS, _PAUSE = 7, 151, 13  # frames
_RISE = 8.0  # decibels over the quietest nearby moment: steady noise of any loudness stays below it


class Sound:
    def __init__(self, samples: np.ndarray, rate: int) -> None:
        size = round(rate * _FRAME)
        frames = np.pad(samples, (0, -len(samples) % size), "reflect").reshape(-1, size)
        spectra = np.fft.rfft(frames * np.hanning(size).astype(np.float32))[:, 2 : 2 + _BANDS * _BINS]
        power = np.abs(spectra).reshape(-1, _BANDS, _BINS) ** 2 + _QUIETEST
        levels = _around(10 * np.log10(power).mean(-1), _SYLLABLE).mean(-1)
        self._is_heard = (levels - _around(levels, _SURROUNDINGS).min(-1)).max(-1) > _RISE
        self._loudness = _around(np.sqrt(power.sum((1, 2))), _PAUSE) @ np.hanning(_PAUSE + 2)[1:-1]

    def start(self) -> float | None:
        """Of the first sound."""
        return int(self._is_heard.argmax()) * _FRAME if self._is_heard.any() else None

    def heard(self, start: float, end: float) -> float:
        """How much of this span has sound."""
        return int(self._is_heard[_frame(start) : _frame(end)].sum()) * _FRAME

    def narrowed(self, start: float, end: float, margin: float) -> tuple[float, float]:
        """This span without the silence at its ends, but for a margin."""
        [frames] = self._is_heard[_frame(start) : _frame(end)].nonzero()
        if not len(frames):
            return start, end
        first, last = (start + int(frame) * _FRAME for frame in (frames[0], frames[-1] + 1))
        return max(start, first - margin), min(end, last + margin)

    def pause(self, start: float, end: float) -> float:
        """The quietest moment in this span."""
        first = min(_frame(start), len(self._loudness) - 1)
        span = self._loudness[first : max(_frame(end), first + 1)]
        return (first + len(span) - 1 - int(span[::-1].argmin())) * _FRAME


def _frame(seconds: float) -> int:
    return max(0, round(seconds / _FRAME))


def _around(values: np.ndarray, width: int) -> np.ndarray:
    """For each frame, its neighbours' values along a new last axis."""
    margins = [(width // 2, width // 2), *[(0, 0)] * (values.ndim - 1)]
    return sliding_window_view(np.pad(values, margins, "reflect"), width, axis=0)
