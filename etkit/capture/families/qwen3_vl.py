"""Qwen3-VL: pictures and pairs of frames, positions on three axes, and further features for the first layers."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from transformers.image_utils import SizeDict

from etkit.capture.families.native import Native, Patched
from etkit.capture.step import Step
from etkit.spec.media import Fit, Sampling, Video, VideoText

_USUAL_TOKENS = 1024  # a megapixel. The published limit is 16 times that, which no phone has the memory for.
# For each token: its row and its column in the picture; and by how much it moves all later positions, since a
# picture takes only as many as its longer side.
_POSITION_CHANNELS = 3
_ONE_SEQUENCE = (0, 2**62)  # as attention's `cu_seqlens`: to the end, however long


class Qwen3VL(Native):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        vision = self.model.config.vision_config
        self.patch, self.merge, self.frames = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        self.deep_layers = getattr(self.model.model.visual, "deepstack_visual_indexes", [])
        self.extra_channels = len(self.deep_layers) * vision.out_hidden_size + _POSITION_CHANNELS

    def usual_tokens(self, context: int) -> int:
        return min(self.processor.image_processor.size["longest_edge"] // self.cell**2, _USUAL_TOKENS, context // 2)

    def limited(self, tokens: int) -> Fit:
        settings, most = self.processor.image_processor, tokens * self.cell**2
        least = min(settings.size["shortest_edge"], most // 4)  # scaling up rounds up, and has to stay within the limit
        settings.size = SizeDict(shortest_edge=least, longest_edge=most)
        low = max(most // 4, 2 * least)
        return self.fitting(settings, least, most, low)

    def video(self, tokens: int, context: int) -> Video:
        """All frames together take up to half of the context, which leaves room for their times."""
        processor, settings, area = self.processor, self.processor.video_processor, self.cell**2
        most = min(settings.size["longest_edge"], context // 2 * self.frames * area)
        least = min(settings.size["shortest_edge"], tokens * area // 4)
        settings.size = SizeDict(shortest_edge=least, longest_edge=most)
        settings.max_video_tokens = min(tokens, settings.max_video_tokens) if settings.cap_pixels_per_frame else tokens
        settings.cap_pixels_per_frame = True
        return Video(
            input_name="pixel_values_videos",
            placeholder_id=self.model.config.video_token_id,
            frames_per_unit=self.frames,
            sampling=Sampling(
                rule="round", per_second=settings.fps, least=settings.min_frames, most=settings.max_frames
            ),
            preparation=self.fitting(settings, least, most, most),
            max_frame_pixels=settings.max_video_tokens * area,
            text=VideoText(
                before="",
                before_unit="<{seconds} seconds>" + processor.vision_start_token,
                after_unit=processor.vision_end_token,
                between_units="",
                after="",
            ),
        )

    def encode_patches(self, picture: Patched) -> Tensor:
        visual, features = self.model.model.visual, []
        hidden = visual.patch_embed(picture.pixels.flatten(1))
        hidden = hidden + _interpolated(visual.pos_embed, picture).to(hidden.dtype)
        rotation = visual.rotary_emb(hidden, picture.places)
        for number, block in enumerate(visual.blocks):
            hidden = block(hidden, cu_seqlens=torch.tensor(_ONE_SEQUENCE), position_embeddings=rotation)
            if number in self.deep_layers:
                features.append(visual.deepstack_merger_list[self.deep_layers.index(number)](hidden))
        places, last = picture.cell_places, picture.cell_places[-1:]
        is_last = ((places - last).sum(1, keepdim=True) + 1).clamp(min=0)
        shift = is_last * (torch.maximum(last[:, :1], last[:, 1:]) + 1) - 1
        return torch.cat([visual.merger(hidden), *features, torch.cat([places, shift], 1).to(hidden.dtype)], dim=-1)

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        width = self.model.config.text_config.hidden_size
        embeddings, *features = inputs[..., :-_POSITION_CHANNELS].split(width, dim=-1)
        row, column, shift = inputs[0, :, -_POSITION_CHANNELS:].float().unbind(1)
        moved = step.recall("position_shift", (1,), torch.float32) + shift.cumsum(0)
        step.keep("position_shift", moved[-1:])
        start = step.position.float() + moved - shift
        positions = torch.stack([start, start + row, start + column]).long()

        def add(extra: Tensor, module: torch.nn.Module, args: Any, hidden_states: Tensor) -> Tensor:
            return hidden_states + extra

        with contextlib.ExitStack() as hooks:
            for layer, extra in zip(self.model.get_decoder().layers, features, strict=False):
                hooks.enter_context(layer.register_forward_hook(functools.partial(add, extra)))
            return super().decode(step, embeddings, position_ids=positions[:, None], **kwargs)


def _interpolated(table: Any, picture: Patched) -> Tensor:
    """The square table of positions, stretched from corner to corner of the picture."""
    side = round(table.num_embeddings**0.5)
    exact = (picture.places * (side - 1) / (picture.grid - 1).clamp(min=1)).clamp(0, side - 1)
    before = exact.floor()
    ends = [(before, 1 - (exact - before)), ((before + 1).clamp(max=side - 1), exact - before)]
    corners = [
        table((rows[:, 0] * side + columns[:, 1]).long()) * (down[:, :1] * across[:, 1:])
        for rows, down in ends
        for columns, across in ends
    ]
    return sum(corners[1:], corners[0])


FAMILY = Qwen3VL
