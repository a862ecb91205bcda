"""How close a bundle is to its original. docs/parity.md explains each figure."""

from typing import NotRequired

from typing_extensions import TypedDict

FLOAT_TOLERANCE = 1e-3


class Distance(TypedDict):
    positions: int
    max_logit_error: float
    kl: float
    kl_p99: float
    noise: float
    top1: float


class Fidelity(Distance):
    tokens_agreed: int
    tokens: int
    encoder_error: float | None
    graph_error: NotRequired[float]  # these two where the export rounds
    file_error: NotRequired[float]


class Closeness(TypedDict):
    """An embedder's: each error is relative to the length of the original's embedding."""

    texts: int
    max_error: float
    mean_error: float
    min_cosine: float
    graph_error: NotRequired[float]
    file_error: NotRequired[float]
