"""Voxtral: Whisper's encoder, 30 s at a time, in front of a Llama decoder."""

import torch.nn.functional as F
from torch import Tensor

from etkit.capture.families.base import Encoder, Function, Multimodal
from etkit.capture.logmel import SAMPLES, chunked_log_mel
from etkit.graph.dims import LENGTH
from etkit.spec.media import Audio, Medium

_AROUND_A_CLIP = 16  # positions that the shortest prompt needs beside its audio


class Voxtral(Multimodal):
    auto_class = "AutoModelForMultimodalLM"
    context = 5120  # five minutes of audio are 3,750 positions, and their transcript about 1,100

    def encoders(self, context: int) -> list[Encoder]:
        encoder, settings = self.model.config.audio_config, self.processor.feature_extractor
        tokens = encoder.max_source_positions * encoder.hidden_size // encoder.intermediate_size
        seconds = max(1, (context - _AROUND_A_CLIP) // tokens) * settings.chunk_length
        medium = Medium(
            modality="audio",
            input_name="input_features",
            placeholder_id=self.model.config.audio_token_id,
            unit_shape=(1, encoder.num_mel_bins, settings.nb_max_frames),
            tokens_per_unit=tokens,
            audio=Audio(sample_rate=settings.sampling_rate, unit_seconds=settings.chunk_length, max_seconds=seconds),
        )
        lengths = range(1, seconds * settings.sampling_rate + 1)
        return [Encoder(medium, self._encode, Function(self._features, SAMPLES, {LENGTH: lengths}))]

    def _encode(self, unit: Tensor) -> Tensor:
        return self.model.model.get_audio_features(unit, return_dict=True).pooler_output[None]

    def _features(self, samples: Tensor) -> Tensor:
        settings = self.processor.feature_extractor
        chunks = (samples.shape[0] + settings.n_samples - 1) // settings.n_samples
        padded = F.pad(samples, (0, chunks * settings.n_samples - samples.shape[0]))
        return chunked_log_mel(padded, chunks, settings)


FAMILY = Voxtral
