"""Gemma 4: pictures of any shape, videos and sounds. Its decoder looks each token up again for every layer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.capture.families.base import Encoder, Family
from etkit.capture.families.gemma4_sound import banded_attention, sound_encoder
from etkit.capture.families.native import Native, Patched
from etkit.capture.families.vision import filter_of
from etkit.capture.step import Step
from etkit.errors import UnsupportedError, UsageError
from etkit.spec.media import Fill, Sampling, Video, VideoText

_BUDGETS = (70, 140, 280, 560, 1120)  # the tokens of a picture that the processor can aim at
_DIGITS = (256**2, 256, 1)  # a token's id travels in channels that each hold a byte, which bfloat16 keeps exactly


class Gemma4(Native):
    auto_class = "AutoModelForMultimodalLM"
    recipe_keys = Native.recipe_keys | {"clip_seconds"}
    extra_channels = len(_DIGITS)

    @classmethod
    def has_towers(cls, config: dict[str, Any]) -> bool:
        return bool(config.get("vision_config") or config.get("audio_config"))

    @classmethod
    def for_text(cls) -> type[Family]:
        return Family

    def encoders(self, context: int) -> list[Encoder]:
        config, recipe, encoders = self.model.config, self.recipe, []
        if config.vision_config and recipe.wants("image"):
            if config.text_config.use_bidirectional_attention == "vision":
                raise UnsupportedError(
                    "In this Gemma 4 a picture's tokens see each other in some layers only, which etkit can't export.",
                    "Pass --encoders none, or use E2B or E4B.",
                )
            self.patch, self.merge = config.vision_config.patch_size, config.vision_config.pooling_kernel_size
            encoders += super().encoders(context)
        else:
            for key in Native.recipe_keys:
                recipe.set_aside(key, "the bundle has no vision encoder")
        if config.audio_config and recipe.wants("audio"):
            encoder = sound_encoder(self.model, self.processor, recipe.clip_seconds)
            encode = encoder.encode
            encoder.encode = lambda unit: self._as_padding(encode(unit))
            encoders.append(encoder)
        else:
            recipe.set_aside("clip_seconds", "the bundle has no audio encoder")
        return encoders

    def usual_tokens(self, context: int) -> int:
        return self.processor.image_processor.max_soft_tokens

    def limit_for(self, tokens: int) -> int:
        return next((budget for budget in _BUDGETS if budget >= tokens), _BUDGETS[-1])

    def limited(self, tokens: int) -> Fill:
        if tokens not in _BUDGETS:
            raise UsageError(f"Gemma 4 has no `image_tokens` of {tokens}.", f"Choose from {list(_BUDGETS)}.")
        self.processor.image_processor.max_soft_tokens = self.processor.image_seq_length = tokens
        return self._filling(self.processor.image_processor)

    def video(self, tokens: int, context: int) -> Video:
        processor, settings = self.processor, self.processor.video_processor
        settings.max_soft_tokens = min(settings.max_soft_tokens, tokens)
        return Video(
            input_name="pixel_values_videos",
            placeholder_id=self.model.config.video_token_id,
            sampling=Sampling(rule="steps", per_second=None, least=1, most=settings.num_frames),
            preparation=self._filling(settings),
            text=VideoText(
                before="",
                before_unit="{clock} " + processor.boi_token,
                after_unit=processor.eoi_token,
                between_units=" ",
                after="",
            ),
        )

    def _filling(self, settings: Any) -> Fill:
        most, low = (tokens * self.cell**2 for tokens in (settings.max_soft_tokens, _BUDGETS[0]))
        return Fill(rule="fill", resample=filter_of(settings), max_pixels=most, low_pixels=low)

    @contextlib.contextmanager
    def adapted(self) -> Iterator[None]:
        tower = self.model.model.audio_tower
        with banded_attention(tower) if tower else contextlib.nullcontext():
            yield

    def encode_patches(self, picture: Patched) -> Tensor:
        tower, count = self.model.model.vision_tower, picture.cell_places.shape[0]
        first, side = tower.patch_embedder, self.processor.image_processor.max_soft_tokens * self.merge
        row, column = picture.places.clamp(0, side - 1).unbind(1)
        across, down = first.position_embedding_table[:, :side].unbind()  # no picture reaches the rest
        hidden = first.input_proj(2 * picture.pixels.transpose(1, 2).flatten(1) - 1)
        hidden = hidden + (F.embedding(column.long(), across) + F.embedding(row.long(), down))
        places = torch.stack([column, row], dim=1)[None]
        hidden = tower.encoder(hidden[None], None, pixel_position_ids=places).last_hidden_state
        by_cell = hidden.float().reshape(count, self.merge**2, hidden.shape[-1]).unbind(1)
        pooled = sum(by_cell[1:], by_cell[0]) * (tower.pooler.root_hidden_size / self.merge**2)
        if tower.config.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        return self._as_padding(self.model.model.embed_vision(pooled.to(hidden.dtype)))

    def _as_padding(self, embeddings: Tensor) -> Tensor:
        """For its layers, the decoder looks a medium's tokens up as padding."""
        return F.pad(embeddings, (0, self.extra_channels))

    def embed(self, input_ids: Tensor) -> Tensor:
        """The channels hold the id's distance from the padding's, so that zeros stand for that."""
        embeddings = self.model.get_input_embeddings()(input_ids)
        rest, digits = (input_ids.float() - self._padding)[..., None], []
        for worth in _DIGITS:
            digits.append((rest / worth).floor())
            rest = rest - digits[-1] * worth
        return torch.cat([embeddings, *(digit.to(embeddings.dtype) for digit in digits)], dim=-1)

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        config = self.model.config.text_config
        if config.hidden_size_per_layer_input:
            digits = inputs[..., -self.extra_channels :].float() * torch.tensor(_DIGITS, dtype=torch.float32)
            ids = (digits.sum(-1) + self._padding).clamp(0, config.vocab_size_per_layer_input - 1).long()
            kwargs["per_layer_inputs"] = self.model.get_decoder().get_per_layer_inputs(ids, None)
        return super().decode(step, inputs[..., : -self.extra_channels], **kwargs)

    @property
    def _padding(self) -> int:
        return self.model.config.text_config.pad_token_id


FAMILY = Gemma4
