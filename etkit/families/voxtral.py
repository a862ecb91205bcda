"""Voxtral: Whisper's encoder, 30 s at a time, in front of a Llama decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.bundle.manifest import Audio, Media
from etkit.families.base import Function, Multimodal
from etkit.graph.dims import LENGTH
from etkit.graph.logmel import log_mel


class Voxtral(Multimodal):
    auto_class = "AutoModelForMultimodalLM"
    modality = "audio"
    context = 5120  # five minutes of audio are 3,750 positions, and their transcript about 1,100

    def media(self) -> Media:
        encoder, features = self.model.config.audio_config, self.processor.feature_extractor
        return Media(
            modality="audio",
            input_name="input_features",
            placeholder_id=self.model.config.audio_token_id,
            unit_shape=(1, encoder.num_mel_bins, features.nb_max_frames),
            tokens_per_unit=encoder.max_source_positions * encoder.hidden_size // encoder.intermediate_size,
            audio=Audio(sample_rate=features.sampling_rate, unit_seconds=features.chunk_length),
        )

    def encode(self, unit: Tensor) -> Tensor:
        return self.model.model.get_audio_features(unit, return_dict=True).pooler_output[None]

    def preprocessor(self, media: Media) -> Function:
        assert media.audio is not None
        settings = self.processor.feature_extractor

        def features(samples: Tensor) -> Tensor:
            chunks = (samples.shape[0] + settings.n_samples - 1) // settings.n_samples
            padded = F.pad(samples, (0, chunks * settings.n_samples - samples.shape[0]))
            window, filters = torch.hann_window(settings.n_fft), torch.from_numpy(settings.mel_filters)
            rows = log_mel(padded, window, settings.hop_length, filters, chunks * settings.nb_max_frames)
            return rows.reshape(chunks, settings.nb_max_frames, settings.feature_size).transpose(1, 2)

        return Function(features, (LENGTH,), torch.float32, media.audio.max_seconds * media.audio.sample_rate)


FAMILY = Voxtral
