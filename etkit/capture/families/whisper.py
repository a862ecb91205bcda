"""Whisper: an encoder of 30 s of log-mel features, and a decoder whose prompt sets the language and the task."""

from typing import Any, get_args

import torch.nn.functional as F
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from etkit.capture.families.base import Recognizer
from etkit.capture.logmel import chunked_log_mel
from etkit.capture.step import Step
from etkit.errors import EtkitError
from etkit.inputs.languages import language_code
from etkit.spec.speech import Speech, SpeechTask

_SMALLEST_MULTILINGUAL = 51865  # tokens; it tells where old settings don't
_OWN_PROCESSOR = "Save the processor that the model was trained with into the same folder."


class Whisper(Recognizer):
    def speech(self) -> Speech:
        config, settings, features = self.model.config, self.model.generation_config, self.processor.feature_extractor
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        if shape[1:] != (features.feature_size, features.nb_max_frames):
            given = [features.feature_size, features.nb_max_frames]
            raise EtkitError(
                f"The model takes features of shape {[*shape[1:]]}, and its processor makes {given}.", _OWN_PROCESSOR
            )
        vocabulary = self.processor.tokenizer.get_vocab()
        start, no_timestamps = (vocabulary.get(f"<|{name}|>") for name in ("startoftranscript", "notimestamps"))
        if start != config.decoder_start_token_id or no_timestamps is None:
            raise EtkitError("The tokenizer's start of a transcript is not the model's.", _OWN_PROCESSOR)
        is_multilingual = getattr(settings, "is_multilingual", config.vocab_size >= _SMALLEST_MULTILINGUAL)
        codes = [*LANGUAGES, *(name.strip("<|>") for name in getattr(settings, "lang_to_id", {}))]
        languages = _tokens(vocabulary, codes if is_multilingual else [])
        tasks = _tokens(vocabulary, list(get_args(SpeechTask)) if is_multilingual else [])
        language, task = self._fixed(languages, tasks)
        return Speech(
            sample_rate=features.sampling_rate,
            window_seconds=features.chunk_length,
            features_shape=shape,
            seconds_per_timestamp=features.chunk_length / config.max_source_positions,
            start_token=start,
            end_token=self.processor.tokenizer.eos_token_id,
            no_timestamps_token=no_timestamps,
            languages=languages,
            tasks=tasks,
            language=language,
            task=task or "transcribe",
            suppressed=settings.suppress_tokens or [],
            suppressed_first=settings.begin_suppress_tokens or [],
        )

    def _fixed(self, languages: dict[str, int], tasks: dict[str, int]) -> tuple[str | None, Any]:
        """A fine-tune's settings name its language and task, or in older ones force their tokens."""
        settings = self.model.generation_config
        language, task = getattr(settings, "language", None), getattr(settings, "task", None)
        if not languages:
            return None, None
        if language or task:
            return language and language_code(language, languages), task
        forced = getattr(settings, "forced_decoder_ids", None) or getattr(self.model.config, "forced_decoder_ids", None)
        tokens = {token for _, token in forced or []}
        language, task = (next((name for name in known if known[name] in tokens), None) for known in (languages, tasks))
        return language, task

    def features(self, samples: Tensor) -> Tensor:
        settings = self.processor.feature_extractor
        return chunked_log_mel(F.pad(samples, (0, settings.n_samples - samples.shape[0])), 1, settings)

    def encode(self, features: Tensor) -> Tensor:
        return self.model.get_encoder()(features).last_hidden_state

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        given = {"decoder_input_ids": inputs, "decoder_position_ids": step.position[None]}
        return self.model(encoder_outputs=(kwargs["encoded"],), cache=step, use_cache=True, **given).logits

    def trained_context(self) -> int:
        return self.model.config.max_target_positions


def _tokens(vocabulary: dict[str, int], names: list[str]) -> dict[Any, int]:
    return {name: vocabulary[f"<|{name}|>"] for name in names if f"<|{name}|>" in vocabulary}


FAMILY = Whisper
