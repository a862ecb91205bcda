"""One call of a decoder while it is traced: its masks, and the states that take its cache's place."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from etkit.errors import UnsupportedError
from etkit.graph import ops
from etkit.graph.ir import Node, State
from etkit.graph.trace import emit, node_of

HIDDEN = 1e30  # taken from a score for each position by which a key is out of sight
traced_step: ContextVar["Step | None"] = ContextVar("step", default=None)


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def current_step() -> "Step":
    step = traced_step.get()
    if step is None:
        raise UnsupportedError("it has a decoder's state, outside a decoder")
    return step


@dataclass
class Step:
    """One call of a decoder while it is traced. The model takes it for its cache.

    `update` stores nothing: attention stores the keys that it is given, so layers that are handed the same keys
    share one cache. A model that asks its cache for anything else is refused.
    """

    position: Tensor  # [S]
    context: int
    max_length: int
    lookahead: Tensor | None = None  # [S]: how many later tokens each token sees, within an image
    has_cross_attention: bool = False  # which takes no mask, and whose keys are not cached here
    attends_by_itself: bool = False  # the model is then handed the whole cache: see `handwritten.py`
    masks: dict[Node, Tensor] = field(default_factory=dict)  # for each, the position that each of its slots holds
    unattended: int = 0  # updates that no attention call has followed yet
    _has_recurred: bool = False  # since the running layer asked for its state
    _masks: dict[tuple[int | None, bool], Tensor] = field(default_factory=dict)
    _stored: dict[tuple[Node, int], Tensor] = field(default_factory=dict)
    _numbers: dict[str, Iterator[int]] = field(default_factory=lambda: collections.defaultdict(itertools.count))
    _recalled: dict[str, State] = field(default_factory=dict)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return setting(traced_step, self)

    def mask(self, window: int | None, is_chunked: bool = False) -> Tensor:
        """Additive mask [1, 1, S, slots]. It is float arithmetic, which stays inside the delegate.

        A window ends at each query. Chunks are as long, and lie one after another.
        """
        kind = (None, False) if window is None or window >= self.context else (window, is_chunked)
        if kind not in self._masks:
            self._masks[kind] = self._mask(*kind)
        return self._masks[kind]

    def _mask(self, window: int | None, is_chunked: bool) -> Tensor:
        slots = min(self.context, window + self.max_length - 1) if window else self.context
        query, key = self.position.float()[:, None], torch.arange(slots, dtype=torch.float32)
        if slots < self.context:  # each slot holds the latest position that falls on it
            key = key + torch.floor((query[-1] - (key - 0.5)) / slots) * slots
        margin = (query if self.lookahead is None else query + self.lookahead.float()[:, None]) - key
        if window:
            first = torch.floor((query + 0.5) / window) * window if is_chunked else query - (window - 1)
            margin = torch.minimum(margin, key - first.clamp(min=0))
        mask = (margin.clamp(max=0) * HIDDEN)[None, None]
        self.masks[node_of(mask)] = key
        return mask

    def store(self, name: str, new: Tensor, slots: int) -> Tensor:
        key = (node_of(new), slots)
        if key not in self._stored:
            shape = (1, new.shape[1], slots, new.shape[3])
            is_ring = slots < self.context
            state = State(f"{name}_{next(self._numbers[name])}", "ring" if is_ring else "static", shape, new.dtype)
            slot = self.position % slots if is_ring else self.position
            self._stored[key] = emit(ops.store, state, new, self.position, slot, shape=shape, dtype=new.dtype)
        return self._stored[key]

    def recall(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The recurrent state `name`, which `keep` then replaces."""
        state = self._recalled[name] = State(name, "recurrent", shape, dtype)
        return emit(ops.recall, state, self.position, shape=shape, dtype=dtype)

    def recur(self, shape: Sequence[int], recurrence: Callable[[Tensor], Sequence[Tensor]]) -> Sequence[Tensor]:
        """The output and the new state that `recurrence` makes of a float32 state of its own."""
        name = f"recurrent_{next(self._numbers['recurrent'])}"
        output, state = recurrence(self.recall(name, tuple(shape), torch.float32))
        self.keep(name, state)
        self._has_recurred = True
        return output, state

    def keep(self, name: str, new: Tensor) -> None:
        emit(ops.keep, self._recalled[name], new, shape=new.shape, dtype=new.dtype)

    # What transformers asks of a cache.

    is_sliding = ()  # asked only to choose a layer for `get_mask_sizes`
    is_initialized = True

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.attends_by_itself:
            return self.store("keys", key, self.context), self.store("values", value, self.context)
        if self.unattended:
            raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
        self.unattended += 1
        return key, value

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.position[0]

    def get_query_offset(self, layer_idx: int = 0) -> Tensor:
        return self.position[0]

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.context, 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """None sends a convolution down its path for many tokens, which serves one token as well."""

    def update_conv_state(self, new: Tensor, layer_idx: int, conv_kernel_size: int, state_idx: int = 0) -> Tensor:
        """`new` [1, channels, S], after the inputs that came before it."""
        name, past = f"conv_{layer_idx}_{state_idx}", conv_kernel_size - 1
        rows = torch.cat([self.recall(name, (1, past, new.shape[1]), new.dtype), new.transpose(1, 2)], dim=1)
        self.keep(name, rows[:, -past:])
        return rows.transpose(1, 2)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """None, as for a convolution. The recurrence knows the shape, and recalls and keeps the state."""
        self._has_recurred = False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        if not self._has_recurred:
            raise UnsupportedError("it keeps a recurrent state by a rule that etkit doesn't have")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it needs '{name}' of its cache, a kind of state that etkit doesn't have")
