"""transformers' own `generate()` for Whisper, with a bundle in the model's place."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, WhisperConfig
from transformers.generation import GenerateEncoderDecoderOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from etkit.errors import EtkitError, UsageError, first_line, require_type
from etkit.runtime.generation import Generator, run_with_streamer
from etkit.runtime.listening import Listener
from etkit.runtime.options import chosen_options

_FROM_THE_PROCESSOR = "Pass what the bundle's processor gives for one recording."


class _OneWindow(GenerationMixin):
    """What Whisper's loop over windows calls as its base class."""

    listener: Listener
    generator: Generator

    def generate(self, features: Tensor, decoder_input_ids: Tensor, **kwargs: Any) -> Any:
        for name in ("synced_gpus", "attention_mask", "decoder_attention_mask"):
            kwargs.pop(name, None)
        streamer, seen = kwargs.pop("streamer", None), torch.ones_like(decoder_input_ids)
        result, run = self.generator.prepare(input_ids=decoder_input_ids, attention_mask=seen, **kwargs)
        self.listener.hear(features)
        run_with_streamer(result, run, streamer, reuse=True)
        return result.output(GenerateEncoderDecoderOutput)


class WhisperGenerator(WhisperGenerationMixin, _OneWindow):
    device = torch.device("cpu")
    # The loop reads the encoder's strides.
    model = SimpleNamespace(
        encoder=SimpleNamespace(conv1=SimpleNamespace(stride=[1]), conv2=SimpleNamespace(stride=[2]))
    )

    def __init__(self, folder: Path, listener: Listener, generator: Generator) -> None:
        self.config = WhisperConfig.from_json_file(folder / "config.json")
        self.listener, self.generator, self.generation_config = listener, generator, generator.generation_config

    def checked_generate(self, features: Any, generation_config: GenerationConfig | None, **kwargs: Any) -> Any:
        require_type("input_features", features, Tensor, "the processor's `input_features`, as a tensor")
        if features.dim() != 3 or features.shape[:2] != (1, self.config.num_mel_bins) or not features.numel():
            raise UsageError(f"`input_features` can't have the shape {tuple(features.shape)}.", _FROM_THE_PROCESSOR)
        if kwargs.get("return_token_timestamps"):
            raise UsageError(
                "`return_token_timestamps` is not supported.", "Pass `return_timestamps=True` for segments."
            )
        if (getattr(generation_config, "num_return_sequences", 1) or kwargs.get("num_return_sequences") or 1) != 1:
            raise UsageError("`num_return_sequences` is not supported.", "A bundle generates one sequence.")
        chosen_options({"generation_config": generation_config} | kwargs | {"temperature": None})
        try:
            return WhisperGenerationMixin.generate(self, features, generation_config, **kwargs)
        except EtkitError:
            raise
        except (ValueError, TypeError) as error:
            raise UsageError(f"{first_line(error)}.", "Change that generation option.") from error

    def forward(self, input_features: Tensor, decoder_input_ids: Tensor, **kwargs: Any) -> Any:
        """The logits at every position, from which the loop detects the language and silence."""
        frames, ids = 2 * self.config.max_source_positions, decoder_input_ids[0].tolist()
        if input_features.shape[-1] != frames:
            raise UsageError(f"To detect a language, `input_features` need {frames} frames.", _FROM_THE_PROCESSOR)
        self.listener.hear(input_features)
        rows = [self.listener.logits_after(ids[: end + 1]) for end in range(len(ids))]
        return SimpleNamespace(logits=torch.stack(rows, 1))

    __call__ = forward

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        return {"decoder_input_ids": input_ids}
