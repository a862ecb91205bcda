"""Gemma 4's conformer, which takes a clip whole and attends to a few frames around each."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.capture.families.base import Encoder, Function
from etkit.capture.logmel import SAMPLES, fourier
from etkit.errors import UnsupportedError, UsageError
from etkit.graph.dims import LENGTH
from etkit.spec.media import Audio, Medium

_LONGEST = 30  # seconds: the processor cuts a clip there


def sound_encoder(model: Any, processor: Any, clip_seconds: int | None) -> Encoder:
    settings, seconds = processor.feature_extractor, clip_seconds or _LONGEST
    if seconds > _LONGEST:
        raise UsageError(f"Gemma 4 hears clips of up to {_LONGEST} s.", f"Set `clip_seconds` to {_LONGEST} or less.")
    if settings.dither or settings.preemphasis:
        raise UnsupportedError(
            "This processor dithers or pre-emphasizes its sound, and a bundle's can't.", "Pass --encoders vision."
        )
    samples = seconds * settings.sampling_rate
    medium = Medium(
        modality="audio",
        input_name="input_features",
        placeholder_id=model.config.audio_token_id,
        unit_shape=(1, _frames(settings, samples), settings.feature_size),
        variable_axis=1,
        tokens_per_unit=processor._compute_audio_num_tokens(range(samples), settings.sampling_rate),
        audio=Audio(sample_rate=settings.sampling_rate, unit_seconds=seconds, max_seconds=seconds),
    )
    lengths = range(settings.frame_length + settings.hop_length, samples + 1)
    features = Function(functools.partial(_features, settings), SAMPLES, {LENGTH: lengths})
    return Encoder(medium, functools.partial(_encode, model.model), features)


def _frames(settings: Any, samples: int) -> int:
    """A frame needs one sample after its end."""
    return (samples + settings.frame_length // 2 - settings.frame_length - 1) // settings.hop_length + 1


def _features(settings: Any, samples: Tensor) -> Tensor:
    size, window = settings.frame_length, torch.from_numpy(settings.window) * settings.input_scale_factor
    frames = F.pad(samples, (size // 2, 0)).unfold(0, size + 1, settings.hop_length)[:, :size]
    real, imaginary = F.linear(frames, fourier(window, settings.fft_length)).square().chunk(2, dim=1)
    mels = F.linear((real + imaginary).sqrt(), torch.from_numpy(settings.mel_filters).float().T)
    logs = (mels + float(settings.mel_floor)).log()[None]
    if settings.per_bin_mean is not None:
        logs = logs - torch.from_numpy(settings.per_bin_mean).float()
    return logs if settings.per_bin_stddev is None else logs / torch.from_numpy(settings.per_bin_stddev).float()


def _encode(model: Any, unit: Tensor) -> Tensor:
    """The tower without its masks, which a clip that isn't padded doesn't need."""
    tower = model.audio_tower
    hidden, _ = tower.subsample_conv_projection(unit)
    distances = tower.rel_pos_enc(hidden)
    for layer in tower.layers:
        hidden = layer(hidden, attention_mask=None, position_embeddings=distances)
    return model.embed_audio(tower.output_proj(hidden))


@contextlib.contextmanager
def banded_attention(tower: Any) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for module in (layer.self_attn for layer in tower.layers):
            patches.enter_context(mock.patch.object(module, "forward", functools.partial(_attention, module)))
        yield


def _attention(module: Any, hidden_states: Tensor, position_embeddings: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
    """One step for each distance in sight. The original gathers blocks, and masks most of what it computes."""
    length, heads = hidden_states.shape[1], (module.num_heads, module.head_dim)
    past, future = module.max_past_horizon, module.max_future_horizon
    query, key, value = (
        layer(hidden_states).float().reshape(length, *heads) for layer in (module.q_proj, module.k_proj, module.v_proj)
    )
    query = query * (module.q_scale * F.softplus(module.per_dim_scale))
    key, value = (F.pad(x, (0, 0, 0, 0, past, future)) for x in (key * module.k_scale, value))
    relative = module.relative_k_proj(position_embeddings).float().reshape(-1, *heads)
    relative = F.pad(relative, (0, 0, 0, 0, 0, past + future))  # the furthest may have no embedding
    starts = range(1, past + max(future, 1))  # of each distance's keys, among the padded ones
    scores = torch.cat([(query * (key[n : n + length] + relative[n])).sum(-1, keepdim=True) for n in starts], -1)
    cap, hidden = module.attention_logits_soft_cap, module.config.attention_invalid_logits_value
    is_padding = F.pad(torch.zeros(length), (past, future), value=1.0)
    mask = torch.stack([is_padding[n : n + length] for n in starts], -1)[:, None] * hidden
    weights = (torch.tanh(scores / cap) * cap + mask).softmax(-1)
    terms = [weights[..., index : index + 1] * value[n : n + length] for index, n in enumerate(starts)]
    output = sum(terms[1:], terms[0]).reshape(1, length, module.num_heads * module.head_dim)
    return module.post(output.to(hidden_states.dtype)), None
