"""The graphs of a bundle's methods, traced from a model through its family."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.capture import experts, handwritten, rope, substitutes
from etkit.capture.families.base import Encoder, Family, Function, Multimodal
from etkit.capture.step import Step
from etkit.errors import UnsupportedError, UsageError
from etkit.graph.build import fix_size
from etkit.graph.dims import KEPT, LENGTH, ROUTED, Dim
from etkit.graph.ir import Graph, Node, TensorType
from etkit.graph.trace import symbolic, trace
from etkit.spec.drafting import Drafting
from etkit.spec.embedding import Embedding
from etkit.spec.manifest import decoder_method
from etkit.spec.media import Medium, Modality
from etkit.spec.speech import Speech
from etkit.spec.tasks import Limits

_NEVER_SAMPLED = -1e4  # finite in float16
_CHUNK_OF_A_MIXTURE = 512
_MOST_GUESSES = 15
_BESIDE_A_UNIT = 64  # positions that a context has to have beside one tile's or chunk's
IDS, POSITIONS = TensorType((1, LENGTH), torch.int64), TensorType((LENGTH,), torch.int64)


@dataclass
class Methods:
    decoder: dict[str, Graph]  # the main method, and those that share its weights; an embedder's too
    encoders: dict[str, Graph]
    preprocessors: dict[Modality, Graph]
    limits: Limits
    media: list[Medium] = field(default_factory=list)
    speech: Speech | None = None
    embedding: Embedding | None = None
    drafting: Drafting = field(default_factory=Drafting)

    @property
    def main_name(self) -> str:
        return decoder_method(self.media, self.speech)

    @property
    def main(self) -> Graph:
        return self.decoder[self.main_name]

    @property
    def graphs(self) -> dict[str, Graph]:
        return self.decoder | self.encoders


def trace_methods(family: Family, tokens: int, can_draft: bool) -> Methods:
    """Every method of a language model. `tokens` is the size of the tokenizer."""
    context = _context(family)
    encoders = _chosen_encoders(family, context)
    media = [encoder.medium for encoder in encoders]
    for medium in media:
        _require_room(context, medium)
    length = min(context, max([_chunk(family), *(medium.tokens_per_unit for medium in media)]))
    guesses = min(_MOST_GUESSES, length - 1) if can_draft and family.recipe.draft else 0
    decoder = trace_decoder(family, context, length, tokens, most_kept=1 + guesses)
    drafting = Drafting(most_tokens=guesses)
    if guesses and (obstacle := _against_drafting(family, decoder, context)):
        fix_size(decoder, KEPT, 1)
        drafting = Drafting(left_out=obstacle)
    methods = Methods({}, {}, {}, _limits(family, decoder, context, length, drafting), media, drafting=drafting)
    if isinstance(family, Multimodal):
        embedding = Function(family.embed, IDS, {LENGTH: range(1, length + 1)})
        methods.decoder["token_embedding"] = _trace_function(family, embedding)
    methods.decoder[decoder_method(media)] = decoder
    for encoder in encoders:
        methods.encoders[encoder.medium.method] = _trace_encoder(family, encoder)
        if encoder.preprocessor:
            methods.preprocessors[encoder.medium.modality] = _trace_function(family, encoder.preprocessor)
    return methods


def _against_drafting(family: Family, decoder: Graph, context: int) -> str | None:
    if any(state.kind == "recurrent" for state in decoder.states):
        return "the model has a state that can't be taken back after a wrong guess"
    if rope.threshold(family.model, context):
        return "the model's rotary embedding changes within this context"
    cuts = (node for node in decoder.nodes if node.op == torch.ops.aten.slice.Tensor and KEPT in node.shape)
    if any(cut.args[0].shape[cut.args[1]] == 1 for cut in cuts if cut.shape[cut.args[1]] == KEPT):
        return "the model computes the logits of its last position only"
    return None


class _LastPositions(int):
    """As `logits_to_keep`, the size KEPT. transformers wants an int there, and slices from its negative."""

    def __neg__(self) -> Any:
        return -symbolic(KEPT)


def trace_decoder(family: Family, context: int, length: int, tokens: int = 0, most_kept: int | None = 1) -> Graph:
    """It gives the logits of the last position; of up to `most_kept`; or, for None, of all."""
    sizes = dict.fromkeys([LENGTH, ROUTED], range(1, length + 1))
    kept = 1 if most_kept else 0
    if most_kept and most_kept > 1:
        sizes[KEPT], kept = range(1, most_kept + 1), _LastPositions(1)
    model, threshold = family.model, rope.threshold(family.model, context)
    if not {"cache", "past_key_values"} & {*inspect.signature(model.forward).parameters}:
        raise _keeps_no_cache(model)
    by_itself = family.attends_by_itself()
    masks: set[Node] = set()

    def forward(inputs: Tensor, cache_position: Tensor) -> Tensor:
        positions = rope.checked_positions(cache_position, context, threshold)
        step = Step(positions, context, length, attends_by_itself=by_itself)
        with step.active(), rope.adapted(model, cache_position, threshold):
            logits = family.decode(step, inputs, logits_to_keep=kept)
        if step.unattended:
            raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
        masks.update(step.masks)
        return covering(logits[:, -kept:], tokens)

    first = IDS
    if isinstance(family, Multimodal):
        first = TensorType((1, LENGTH, model.get_input_embeddings().embedding_dim + family.extra_channels), model.dtype)
    with traceable(family):
        graph = trace(forward, [first, POSITIONS], sizes, model)
    if by_itself:
        handwritten.recognise(graph, masks)
    if not graph.states:
        raise _keeps_no_cache(model)
    return graph


def _keeps_no_cache(model: torch.nn.Module) -> UnsupportedError:
    cause = f"Can't export {type(model).__name__}: it keeps nothing in the cache that it is given."
    return UnsupportedError(cause, "It is not among the architectures that etkit supports: see docs/architectures.md.")


def covering(logits: Tensor, tokens: int) -> Tensor:
    """The stock samplers trust the logits to cover the tokenizer."""
    missing = tokens - logits.shape[-1]
    return F.pad(logits, (0, missing), value=_NEVER_SAMPLED) if missing > 0 else logits


def _chosen_encoders(family: Family, context: int) -> list[Encoder]:
    recipe, offered = family.recipe, family.encoders(context) if isinstance(family, Multimodal) else []
    encoders = [encoder for encoder in offered if recipe.wants(encoder.medium.modality)]
    if not encoders and recipe.encoders in ("vision", "audio"):
        raise UsageError(f"This model has no {recipe.encoders} encoder.", "Leave out --encoders.")
    return encoders


def _trace_encoder(family: Family, encoder: Encoder) -> Graph:
    def encode(unit: Tensor) -> Tensor:
        return encoder.encode(unit.to(family.model.dtype))

    shape: list[Dim] = list(encoder.medium.unit_shape)
    axis, sizes = encoder.medium.variable_axis, {}
    if axis is not None:
        sizes[LENGTH], shape[axis] = range(1, shape[axis] + 1), LENGTH
    return _trace_function(family, Function(encode, TensorType(tuple(shape), torch.float32), sizes))


def _trace_function(family: Family, function: Function) -> Graph:
    with traceable(family):
        return trace(function.call, [function.input, *function.further_inputs], function.sizes, family.model)


@contextlib.contextmanager
def traceable(family: Family) -> Iterator[None]:
    with substitutes.substituted(family.model), family.adapted():
        yield


def _context(family: Family) -> int:
    trained = getattr(family.model.config.get_text_config(), "max_position_embeddings", None)
    context = family.recipe.context or min(family.context, trained or family.context)
    if trained and context > trained:
        raise UsageError(
            f"A context of {context} is more than this model's {trained} positions.",
            f"Pass --context {trained} or less.",
        )
    indexed = substitutes.indexed_keys(family.model)
    if indexed and context > indexed:
        raise UsageError(
            f"Past {indexed} positions this model's attention picks its keys by an index, which etkit doesn't have.",
            f"Pass --context {indexed} or less.",
        )
    return context


def _chunk(family: Family) -> int:
    """Each expert gets only some of a call's tokens, and its weights are read all the same.

    So a mixture takes longer calls, unless it has recurrent layers, whose cost grows faster than a call.
    """
    model, recipe = family.model, family.recipe
    has_experts = any(map(experts.is_stack, model.modules()))
    if has_experts and "chunk" not in recipe.model_fields_set and not substitutes.masks_its_states(model):
        return _CHUNK_OF_A_MIXTURE
    return recipe.chunk


def _require_room(context: int, medium: Medium) -> None:
    least = medium.tokens_per_unit + _BESIDE_A_UNIT
    if context < least:
        raise UsageError(
            f"A context of {context} is too small: one {medium.modality} input takes {medium.tokens_per_unit}.",
            f"Pass --context {least} or more.",
        )


def _limits(family: Family, decoder: Graph, context: int, length: int, drafting: Drafting) -> Limits:
    threshold = rope.threshold(family.model, context)
    rings = [state.shape[2] for state in decoder.states if state.kind == "ring"]
    rewind = length - drafting.most_tokens if rings else None  # the slots that a ring has to spare
    return Limits(
        context=context,
        stock_context=threshold or context,
        max_input_length=length,
        ring_slots=max(rings, default=None),
        max_rewind=0 if any(state.kind == "recurrent" for state in decoder.states) else rewind,
        recompute_after=threshold,
    )
