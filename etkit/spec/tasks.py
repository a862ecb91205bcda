"""What a bundle is for, and the limits within which it does that."""

from typing import Literal

from pydantic import BaseModel, PositiveInt

Task = Literal["text-generation"]  # named as in transformers' pipelines


class Limits(BaseModel):
    context: PositiveInt
    stock_context: PositiveInt  # less than `context` only with LongRoPE
    max_input_length: PositiveInt  # tokens or embeddings in one call
    ring_slots: int | None  # of the sliding-window layers' cache
    max_rewind: int | None  # how many positions the cache can go back; None is any number
    recompute_after: int | None  # LongRoPE's threshold
