"""Granite Speech: a conformer whose convolutions span the whole clip, so a clip is one unit of any length."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.capture.families.base import Encoder, Function, Multimodal
from etkit.capture.logmel import SAMPLES, log_mel
from etkit.errors import UnsupportedError
from etkit.graph.dims import LENGTH
from etkit.spec.media import Audio, Medium

_CLIP_SECONDS = 30


class GraniteSpeech(Multimodal):
    auto_class = "AutoModelForSpeechSeq2Seq"
    context = 2048
    recipe_keys = frozenset({"clip_seconds"})

    def encoders(self, context: int) -> list[Encoder]:
        if self.model.config.has_lora_adapter:
            raise UnsupportedError(
                "This Granite Speech switches a LoRA adapter on for audio only, and a bundle has one decoder.",
                "Use a release without the adapter, such as the one of the recipe granite-speech.",
            )
        features, seconds = self.processor.audio_processor, self.recipe.clip_seconds or _CLIP_SECONDS
        samples = seconds * features.sampling_rate
        medium = Medium(
            modality="audio",
            input_name="input_features",
            placeholder_id=self.model.config.audio_token_id,
            unit_shape=(1, self._rows(samples), self.model.config.encoder_config.input_dim),
            variable_axis=1,
            tokens_per_unit=features._get_num_audio_features([samples])[0],
            audio=Audio(sample_rate=features.sampling_rate, unit_seconds=seconds, max_seconds=seconds),
        )
        lengths = range(features.mel_filters.n_fft, samples + 1)
        return [Encoder(medium, self._encode, Function(self._features, SAMPLES, {LENGTH: lengths}))]

    def _rows(self, samples: int) -> int:
        """The encoder takes frames in pairs."""
        return (samples // self.processor.audio_processor.melspec_kwargs["hop_length"] + 1) // 2

    @contextlib.contextmanager
    def adapted(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for layer in self.model.model.encoder.layers:
                patches.enter_context(
                    mock.patch.object(layer.attn, "forward", functools.partial(_block_attention, layer.attn))
                )
            yield

    def _encode(self, unit: Tensor) -> Tensor:
        return self.model.model.get_audio_features(unit, return_dict=True).pooler_output

    def _features(self, samples: Tensor) -> Tensor:
        mel, rows = self.processor.audio_processor.mel_filters, self._rows(samples.shape[0])
        window = F.pad(mel.spectrogram.window, [(mel.n_fft - mel.win_length) // 2] * 2)
        return log_mel(samples, window, mel.hop_length, mel.mel_scale.fb, 2 * rows).reshape(1, rows, 2 * mel.n_mels)


def _block_attention(module: Any, hidden_states: Tensor, attention_dists: Tensor) -> Tensor:
    """Attention within blocks, with the last always padded: the original asks whether it has to be."""
    size, length = module.context_size, hidden_states.shape[1]
    blocks = (length + size - 1) // size
    padded = F.pad(module.pre_norm(hidden_states), (0, 0, 0, blocks * size - length))
    projections = module.to_q(padded), *module.to_kv(padded).chunk(2, dim=-1)
    query, key, value = (
        x.reshape(blocks, size, module.num_heads, module.dim_head).transpose(1, 2) for x in projections
    )
    by_row = query.reshape(blocks * module.num_heads, size, module.dim_head).transpose(0, 1)
    relative = (by_row @ module.rel_pos_emb(attention_dists).transpose(1, 2)).transpose(0, 1)
    scores = (query @ key.transpose(2, 3) + relative.reshape(blocks, module.num_heads, size, size)) * module.scale
    mask = F.pad(torch.zeros(length, dtype=scores.dtype), (0, blocks * size - length), value=-1e4)
    by_head = (scores + mask.reshape(blocks, 1, 1, size)).softmax(-1) @ value
    output = by_head.transpose(1, 2).reshape(1, blocks * size, module.num_heads * module.dim_head)
    return module.to_out(output[:, :length])


FAMILY = GraniteSpeech
