"""Granite Speech: a conformer whose convolutions span the whole clip, so a clip is one unit of any length."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.bundle.manifest import Audio, Media
from etkit.errors import UnsupportedError
from etkit.families.base import Function, Multimodal
from etkit.graph.dims import LENGTH
from etkit.graph.logmel import log_mel

_CLIP_SECONDS = 30


class GraniteSpeech(Multimodal):
    auto_class = "AutoModelForSpeechSeq2Seq"
    modality = "audio"
    context = 2048
    recipe_keys = frozenset({"clip_seconds"})

    def media(self) -> Media:
        if self.model.config.has_lora_adapter:
            raise UnsupportedError(
                "This Granite Speech switches a LoRA adapter on for audio only, and a bundle has one decoder.",
                "Use a release without the adapter, such as the one of the recipe granite-speech.",
            )
        features, seconds = self.processor.audio_processor, self.recipe.clip_seconds or _CLIP_SECONDS
        samples = seconds * features.sampling_rate
        return Media(
            modality="audio",
            input_name="input_features",
            placeholder_id=self.model.config.audio_token_id,
            placeholder_text=self.processor.audio_token,
            unit_shape=(1, self._rows(samples), self.model.config.encoder_config.input_dim),
            variable_axis=1,
            tokens_per_unit=features._get_num_audio_features([samples])[0],
            audio=Audio(sample_rate=features.sampling_rate, unit_seconds=seconds, max_seconds=seconds),
        )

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

    def encode(self, unit: Tensor) -> Tensor:
        return self.model.model.get_audio_features(unit, return_dict=True).pooler_output

    def preprocessor(self, media: Media) -> Function:
        assert media.audio is not None
        mel = self.processor.audio_processor.mel_filters
        window = F.pad(mel.spectrogram.window, [(mel.n_fft - mel.win_length) // 2] * 2)

        def features(samples: Tensor) -> Tensor:
            rows = self._rows(samples.shape[0])
            return log_mel(samples, window, mel.hop_length, mel.mel_scale.fb, 2 * rows).reshape(1, rows, 2 * mel.n_mels)

        return Function(
            features, (LENGTH,), torch.float32, media.audio.max_seconds * media.audio.sample_rate, mel.n_fft
        )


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
    mask = F.pad(torch.zeros(length, dtype=scores.dtype), (0, blocks * size - length), value=-1e4).reshape(
        blocks, 1, 1, size
    )
    output = (
        ((scores + mask).softmax(-1) @ value)
        .transpose(1, 2)
        .reshape(1, blocks * size, module.num_heads * module.dim_head)
    )
    return module.to_out(output[:, :length])


FAMILY = GraniteSpeech
