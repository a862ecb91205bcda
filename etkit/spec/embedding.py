"""A text embedder: what its sentence-transformers files say beyond the graph."""

from typing import Literal

from pydantic import BaseModel, PositiveInt

METHOD = "forward"
NOT_POOLED = 2  # in the mask: a token that others attend to, and that is left out of the pooling

# How a chat template takes a message's content: as a string, or as a list of parts.
MessageForm = Literal["flat", "structured"]


class Embedding(BaseModel):
    dimension: PositiveInt
    is_normalized: bool
    similarity: str
    prompts: dict[str, str]
    default_prompt_name: str | None
    pools_prompt: bool
    message_form: MessageForm | None  # where texts go through the chat template
    original_context: PositiveInt  # the tokens of a text that the original reads
    cuts_long_texts: bool  # or else refuses them: the original would read on past this bundle's context
