"""The graphs of a bundle's methods, traced from a model through its family."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import NewGELUActivation

from etkit.bundle.manifest import Limits, Media
from etkit.errors import UnsupportedError, UsageError
from etkit.families.base import Family, Function, Multimodal
from etkit.graph import attention, rope
from etkit.graph.dims import LENGTH
from etkit.graph.ir import Graph
from etkit.graph.trace import trace

_NEVER_SAMPLED = -1e4  # finite in float16


@dataclass
class Methods:
    decoder: dict[str, Graph]  # `forward`; or `token_embedding` and `text_decoder`
    encoder: dict[str, Graph]
    preprocessor: Graph | None
    limits: Limits
    media: Media | None

    @property
    def stateful(self) -> Graph:
        return self.decoder["text_decoder" if self.media else "forward"]

    @property
    def graphs(self) -> dict[str, Graph]:
        return self.decoder | self.encoder


def trace_methods(family: Family, tokens: int) -> Methods:
    """Every method of the bundle. `tokens` is the size of the tokenizer."""
    media = family.media() if isinstance(family, Multimodal) else None
    context = _context(family, media)
    length = min(context, max(family.recipe.chunk, media.tokens_per_unit if media else 0))
    decoder = trace_decoder(family, context, length, tokens)
    threshold = rope.threshold(family.model, context)
    limits = Limits(
        context=context,
        stock_context=threshold or context,
        max_input_length=length,
        ring_slots=max((state.shape[2] for state in decoder.states if state.kind == "ring"), default=None),
        max_rewind=_max_rewind(decoder, length),
        recompute_after=threshold,
    )
    if not isinstance(family, Multimodal) or media is None:
        return Methods({"forward": decoder}, {}, None, limits, None)
    if media.audio:
        media.audio.max_seconds = (
            media.audio.max_seconds or (context - 16) // media.tokens_per_unit * media.audio.unit_seconds
        )
    preprocessor = family.preprocessor(media)
    return Methods(
        {"token_embedding": trace_embedding(family, length), "text_decoder": decoder},
        {media.method: trace_encoder(family, media)},
        _trace_function(family, preprocessor) if preprocessor else None,
        limits,
        media,
    )


def trace_decoder(family: Family, context: int, length: int, tokens: int = 0, all_positions: bool = False) -> Graph:
    model, threshold = family.model, rope.threshold(family.model, context)

    def forward(inputs: Tensor, cache_position: Tensor) -> Tensor:
        step = attention.Step(rope.checked_positions(cache_position, context, threshold), context, length)
        with step.active(), rope.adapted(model, cache_position, threshold):
            logits = family.decode(step, inputs, logits_to_keep=0 if all_positions else 1)
        if step.unattended:
            raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
        logits = logits if all_positions else logits[:, -1:]
        # The stock sampler trusts the logits to cover the tokenizer.
        return (
            F.pad(logits, (0, tokens - logits.shape[-1]), value=_NEVER_SAMPLED) if tokens > logits.shape[-1] else logits
        )

    first: Any = ((1, LENGTH), torch.int64)
    if isinstance(family, Multimodal):
        first = ((1, LENGTH, model.get_input_embeddings().embedding_dim + family.extra_channels), model.dtype)
    with _traceable(family):
        graph = trace(forward, [first, ((LENGTH,), torch.int64)], range(1, length + 1), model)
    if not graph.states:
        raise UnsupportedError(
            f"Can't export {type(model).__name__}: it keeps nothing in the cache that it is given.",
            "See docs/adding-a-model.md.",
        )
    return graph


def trace_embedding(family: Multimodal, length: int) -> Graph:
    def embed(input_ids: Tensor) -> Tensor:
        embeddings = family.model.get_input_embeddings()(input_ids)
        return F.pad(embeddings, (0, family.extra_channels)) if family.extra_channels else embeddings

    return _trace_function(family, Function(embed, (1, LENGTH), torch.int64, length))


def trace_encoder(family: Multimodal, media: Media) -> Graph:
    shape, axis = list(media.unit_shape), media.variable_axis
    if axis is not None:
        shape[axis] = LENGTH
    length = 1 if axis is None else media.unit_shape[axis]
    return _trace_function(
        family, Function(lambda unit: family.encode(unit.to(family.model.dtype)), tuple(shape), torch.float32, length)
    )


def _trace_function(family: Family, function: Function) -> Graph:
    with _traceable(family):
        return trace(
            function.call,
            [(function.shape, function.dtype)],
            range(function.min_length, function.max_length + 1),
            family.model,
        )


@contextlib.contextmanager
def _traceable(family: Family) -> Iterator[None]:
    # GPT-2 spells the tanh GELU out. As one operator it takes fewer nodes, and loses nothing to cancellation.
    gelu = mock.patch.object(NewGELUActivation, "forward", lambda module, x: F.gelu(x, approximate="tanh"))
    with gelu, attention.replaced(family.model), family.adapted():
        yield


def _context(family: Family, media: Media | None) -> int:
    trained = getattr(family.model.config.get_text_config(), "max_position_embeddings", None)
    context = family.recipe.context or min(family.context, trained or family.context)
    if trained and context > trained:
        raise UsageError(
            f"A context of {context} is more than this model's {trained} positions.",
            f"Pass --context {trained} or less.",
        )
    if media and context < media.tokens_per_unit + 64:
        raise UsageError(
            f"A context of {context} is too small: one {media.modality} input takes {media.tokens_per_unit}.",
            f"Pass --context {media.tokens_per_unit + 64} or more.",
        )
    return context


def _max_rewind(decoder: Graph, length: int) -> int | None:
    """How far the position can be set back with the state still right: a ring has `length` slots to spare."""
    kinds = {state.kind for state in decoder.states}
    return 0 if "recurrent" in kinds else length if "ring" in kinds else None
