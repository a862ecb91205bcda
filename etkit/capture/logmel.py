"""Log-mel features in operators that the stock runtime has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.graph.dims import LENGTH
from etkit.graph.ir import TensorType

SAMPLES = TensorType((LENGTH,), torch.float32)  # of one clip

_FLOOR = 1e-10
_RANGE = 8.0  # decades below the loudest value that are kept


def fourier(window: Tensor, size: int) -> Tensor:
    """The matrix that gives a frame's real parts, and then its imaginary ones. Frames are padded to `size`."""
    angles = 2 * torch.pi / size * torch.outer(torch.arange(size // 2 + 1), torch.arange(len(window))).double()
    return (torch.cat([angles.cos(), angles.sin()]) * window).float()


def log_mel(samples: Tensor, window: Tensor, hop: int, filters: Tensor, frames: int) -> Tensor:
    """Features [frames, mels] of samples [n], as Whisper scales them. `filters` is [frequencies, mels].

    The floor follows the loudest of all frames, so a clip has to be taken whole and not chunk by chunk.
    """
    size = len(window)
    centred = F.pad(samples[None], (size // 2, size // 2), mode="reflect")[0]
    power = F.linear(centred.unfold(0, size, hop)[:frames], fourier(window, size)).square()
    logs = F.linear(power, filters.float().T.repeat(1, 2)).clamp(min=_FLOOR).log() / torch.tensor(10.0).log()
    return (torch.maximum(logs, logs.max().reshape(1, 1) - _RANGE) + 4) / 4


def chunked_log_mel(samples: Tensor, chunks: int, settings: Any) -> Tensor:
    """Features [chunks, mels, frames] of that many whole chunks. `settings` is a `WhisperFeatureExtractor`."""
    window, filters = torch.hann_window(settings.n_fft), torch.from_numpy(settings.mel_filters)
    rows = log_mel(samples, window, settings.hop_length, filters, chunks * settings.nb_max_frames)
    return rows.reshape(chunks, settings.nb_max_frames, settings.feature_size).transpose(1, 2)
