"""A text embedder's one method: from a text's ids and mask to its embedding."""

from torch import Tensor

from etkit.capture import attention, rope
from etkit.capture.families.base import Family
from etkit.capture.methods import IDS, Methods, traceable
from etkit.checkpoint.sentences import Sentences
from etkit.errors import UnsupportedError, UsageError
from etkit.graph.dims import LENGTH
from etkit.graph.trace import trace
from etkit.spec.embedding import METHOD, Embedding
from etkit.spec.recipe import MAX_CONTEXT
from etkit.spec.tasks import EMBEDDING, Limits


class Embedder(Family):
    """Any transformer, with the head that its sentence-transformers files describe."""

    task = EMBEDDING
    length_keys = frozenset({"context"})


def trace_embedder(family: Family, sentences: Sentences) -> Methods:
    model, head = family.model, family.model.sentence_head
    longest = _longest(family, sentences)
    context = family.recipe.context or min(longest, family.context)
    if rope.threshold(model, context):
        raise UnsupportedError(
            "This embedder changes its position encoding with a text's length.",
            f"Pass --context {rope.threshold(model, context)} or less.",
        )

    def forward(input_ids: Tensor, mask: Tensor) -> Tensor:
        kinds = mask.float()
        is_seen = kinds.clamp(max=1)
        with attention.Whole(is_seen, context).active(), rope.adapted(model, input_ids, None):
            states = model(input_ids=input_ids, attention_mask=mask.clamp(max=1), return_dict=True).last_hidden_state
        return head(states, is_seen, is_seen if head.pools_prompt else is_seen * 2 - kinds)

    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    with traceable(family):
        graph = trace(forward, [IDS, IDS], {LENGTH: range(1, context + 1)}, model)
    embedding = Embedding(
        dimension=graph.outputs[0].shape[1],
        is_normalized=head.is_normalized,
        similarity=sentences.similarity,
        prompts=sentences.prompts,
        default_prompt_name=sentences.default_prompt_name,
        pools_prompt=head.pools_prompt,
        message_form=sentences.message_form,
        original_context=longest,
        cuts_long_texts=context == longest or family.recipe.context is not None,
    )
    limits = Limits(context=context, stock_context=context, max_input_length=context)
    return Methods({METHOD: graph}, {}, {}, limits, embedding=embedding)


def _longest(family: Family, sentences: Sentences) -> int:
    """The tokens of a text that sentence-transformers reads."""
    positions = getattr(family.model.config, "max_position_embeddings", -1)
    limits = [min(family.processor.model_max_length, MAX_CONTEXT), *([positions] if positions > 0 else [])]
    longest = sentences.max_length or min(limits)
    if family.recipe.context and family.recipe.context > longest:
        raise UsageError(
            f"A context of {family.recipe.context} is more than the {longest} tokens that this embedder reads.",
            f"Pass --context {longest} or less, or save it with a larger `max_seq_length`.",
        )
    return longest
