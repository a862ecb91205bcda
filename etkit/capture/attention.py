"""The attention and mask functions that etkit registers with transformers, and the caches behind them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from etkit.errors import UnsupportedError
from etkit.graph import ops
from etkit.graph.idioms import aten
from etkit.graph.ir import Node, State
from etkit.graph.trace import emit, node_of

_NAME = "etkit"
_HIDDEN = 1e30  # taken from a score for each position by which a key is out of sight
_NOT_FOR_ATTENTION = {"position_ids", "cache_position"}  # tensors that merely travel through **kwargs
_step: ContextVar["Step | None"] = ContextVar("step", default=None)
_whole: ContextVar["Whole | None"] = ContextVar("whole", default=None)


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@dataclass
class Whole:
    """A call that takes a whole text and keeps no cache, while it is traced."""

    is_seen: Tensor  # [1, L]: zero for padding
    max_length: int

    def active(self) -> contextlib.AbstractContextManager[None]:
        return _set(_whole, self)

    def mask(self, rule: Callable[..., Tensor]) -> Tensor:
        """Additive mask [1, 1, 1 or L, L], for a rule by which each token sees so far back and so far ahead."""
        query, key, wanted = _sampled(rule, self.max_length)
        back, ahead = int(wanted[-1].sum()) - 1, int(wanted[0].sum()) - 1
        if not torch.equal(wanted, (key >= query - back) & (key <= query + ahead)):
            raise UnsupportedError("its attention mask is neither full, causal nor a sliding window")
        margin = self.is_seen - 1
        positions = torch.arange(self.max_length, dtype=torch.float32)[: self.is_seen.shape[1]]
        if back < self.max_length - 1:
            margin = torch.minimum(margin, positions - (positions[:, None] - back))
        if ahead < self.max_length - 1:
            margin = torch.minimum(margin, (positions[:, None] + ahead) - positions)
        return (margin * _HIDDEN)[None, None]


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
    windows: dict[Node, int | None] = field(default_factory=dict)  # of each mask
    unattended: int = 0  # updates that no attention call has followed yet
    recurrent_name: str = ""  # of the state that the running layer has asked for
    _masks: dict[int | None, Tensor] = field(default_factory=dict)
    _stored: dict[tuple[Node, int], Tensor] = field(default_factory=dict)
    _recalled: dict[str, State] = field(default_factory=dict)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return _set(_step, self)

    def mask(self, window: int | None) -> Tensor:
        """Additive mask [1, 1, S, slots]. It is float arithmetic, which stays inside the delegate."""
        window = None if window is None or window >= self.context else window
        if window not in self._masks:
            slots = min(self.context, window + self.max_length - 1) if window else self.context
            query, key = self.position.float()[:, None], torch.arange(slots, dtype=torch.float32)
            if slots < self.context:  # each slot holds the latest position that falls on it
                key = key + torch.floor((query[-1] - (key - 0.5)) / slots) * slots
            margin = (query if self.lookahead is None else query + self.lookahead.float()[:, None]) - key
            if window:
                margin = torch.minimum(torch.minimum(margin, key - query + (window - 1)), key)
            self._masks[window] = (margin.clamp(max=0) * _HIDDEN)[None, None]
            self.windows[node_of(self._masks[window])] = window
        return self._masks[window]

    def store(self, name: str, new: Tensor, slots: int) -> Tensor:
        key = (node_of(new), slots)
        if key not in self._stored:
            shape = (1, new.shape[1], slots, new.shape[3])
            is_ring = slots < self.context
            state = State(f"{name}_{len(self._stored) // 2}", "ring" if is_ring else "static", shape, new.dtype)
            slot = self.position % slots if is_ring else self.position
            self._stored[key] = emit(ops.store, state, new, self.position, slot, shape=shape, dtype=new.dtype)
        return self._stored[key]

    def recall(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The recurrent state `name`, which `keep` then replaces."""
        state = self._recalled[name] = State(name, "recurrent", shape, dtype)
        return emit(ops.recall, state, self.position, shape=shape, dtype=dtype)

    def keep(self, name: str, new: Tensor) -> None:
        emit(ops.keep, self._recalled[name], new, shape=new.shape, dtype=new.dtype)

    # What transformers asks of a cache.

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.unattended:
            raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
        self.unattended += 1
        return key, value

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.position[0]

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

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
        """None, as for a convolution. The family's form of the recurrence knows the shape, and recalls the state."""
        self.recurrent_name = f"recurrent_{layer_idx}_{state_idx}"

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        self.keep(f"recurrent_{layer_idx}_{state_idx}", new)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it needs '{name}' of its cache, a kind of state that etkit doesn't have")


@contextlib.contextmanager
def replaced(model: PreTrainedModel) -> Iterator[None]:
    """Make every part of `model` call etkit's attention."""
    configs = {id(m.config): m.config for m in model.modules() if hasattr(getattr(m, "config", None), "sub_configs")}
    before = [(config, config._attn_implementation_internal) for config in configs.values()]
    try:
        for config, _ in before:
            config._attn_implementation_internal = _NAME
        yield
    finally:
        for config, implementation in before:
            config._attn_implementation_internal = implementation


def _sampled(rule: Callable[..., Tensor], size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Some queries from the first to the last, all keys, and which of them each query sees."""
    query, key, zero = torch.linspace(0, size - 1, 16).long()[:, None], torch.arange(size), torch.tensor(0)
    return query, key, rule(zero, zero, query, key).expand(16, size)


def _mask(
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **kwargs: Any,
) -> Tensor | None:
    """etkit's mask, once the model's own rule has been seen to be the same."""
    if whole := _whole.get():
        return whole.mask(mask_function)
    step = _step.get()
    size = step.context if step else 64
    query, key, wanted = _sampled(mask_function, size)
    offered = (key <= query) & (key > query - (local_size or size)) if step else torch.ones_like(wanted)
    if not torch.equal(wanted, offered) or (attention_mask is not None and not attention_mask.all()):
        raise UnsupportedError("its attention mask is neither causal nor a sliding window")
    return step.mask(local_size) if step else None


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if extra := [name for name, arg in kwargs.items() if isinstance(arg, Tensor) and name not in _NOT_FOR_ATTENTION]:
        raise UnsupportedError(f"its attention takes '{extra[0]}', which etkit's doesn't")
    query, is_windowed = query.transpose(1, 2) * (query.shape[-1] ** -0.5 if scaling is None else scaling), False
    step = _step.get()
    if step and step.has_cross_attention and attention_mask is None:
        step.unattended = 0
    elif step:
        mask = None if attention_mask is None else _without_slices(node_of(attention_mask))
        if mask is None or mask not in step.windows:
            raise UnsupportedError("it builds or changes its attention mask by itself")
        slots, is_windowed = mask.shape[-1], step.windows[mask] is not None
        key, value = step.store("keys", key, slots), step.store("values", value, slots)
        step.unattended = 0
    elif attention_mask is not None and not _whole.get():
        raise UnsupportedError("it passes a mask to an encoder's attention")
    shape = (key.shape[0], *query.shape[1:3], value.shape[3])  # one query may serve a batch of keys
    output = emit(ops.attend, query, key, value, attention_mask, softcap, is_windowed, shape=shape, dtype=query.dtype)
    return output, None


def _without_slices(mask: Node) -> Node:
    """Layers that only the last position needs are given the last row of a mask."""
    return mask.args[0] if mask.op == aten.slice.Tensor and mask.args[1] == 2 else mask


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
