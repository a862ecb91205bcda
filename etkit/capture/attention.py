"""The attention and mask functions that etkit registers with transformers."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from etkit.capture import handwritten, latent
from etkit.capture.step import HIDDEN, Step, setting, traced_step
from etkit.errors import UnsupportedError
from etkit.graph import ops
from etkit.graph.idioms import aten
from etkit.graph.ir import Node
from etkit.graph.trace import emit, node_of, tensor_of

_NAME = "etkit"
_NOT_FOR_ATTENTION = {"position_ids", "cache_position"}  # tensors that merely travel through **kwargs
_whole: ContextVar["Whole | None"] = ContextVar("whole", default=None)


@dataclass
class Whole:
    """A call that takes a whole text and keeps no cache, while it is traced."""

    is_seen: Tensor  # [1, L]: zero for padding
    max_length: int

    def active(self) -> contextlib.AbstractContextManager[None]:
        return setting(_whole, self)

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
        return (margin * HIDDEN)[None, None]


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
    step = traced_step.get()
    size = step.context if step else 64
    query, key, wanted = _sampled(mask_function, size)
    if attention_mask is None or attention_mask.all():
        if step is None and wanted.all():
            return None
        reach = size if local_size is None else local_size
        if step and torch.equal(wanted, (key <= query) & (key > query - reach)):
            return step.mask(local_size) if reach else None  # some models make one for a window that they don't have
        if step and torch.equal(wanted, (key <= query) & (key // reach == query // reach)):
            return step.mask(local_size, is_chunked=True)
    raise UnsupportedError("its attention mask is neither causal, a sliding window nor in chunks")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # each head's sink
    sinks: Tensor | None = None,  # or one for each token too
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if extra := [name for name, arg in kwargs.items() if isinstance(arg, Tensor) and name not in _NOT_FOR_ATTENTION]:
        raise UnsupportedError(f"its attention takes '{extra[0]}', which etkit's doesn't")
    query, scale = query.transpose(1, 2), query.shape[-1] ** -0.5 if scaling is None else scaling
    if latent.is_latent(module):
        query = latent.queries(module, query)
    if s_aux is not None:
        sinks = s_aux.reshape(1, -1, 1, 1).expand(-1, -1, query.shape[1], -1)
    step = traced_step.get()
    # Cross-attention has keys of another sequence. So has any whose queries aren't one for each token.
    is_apart = step and attention_mask is None and (step.has_cross_attention or isinstance(query.shape[1], int))
    if step and not is_apart:
        attention_mask, position_bias = _mask_and_bias(step, attention_mask, position_bias)
        slots = attention_mask.shape[-1]
        key, value = step.store("keys", key, slots), step.store("values", value, slots)
    elif position_bias is not None or sinks is not None:
        raise UnsupportedError("it passes a bias or sinks to an encoder's attention")
    elif attention_mask is not None and not _whole.get():
        raise UnsupportedError("it passes a mask to an encoder's attention")
    if step:
        step.unattended = 0
    shape = (key.shape[0], *query.shape[1:3], value.shape[3])  # one query may serve a batch of keys
    args = query * scale, key, value, attention_mask, softcap, position_bias, sinks
    output = emit(ops.attend, *args, shape=shape, dtype=query.dtype)
    return latent.values(module, output) if latent.is_latent(module) else output, None


def _mask_and_bias(step: Step, mask: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """One of the step's own masks. A bias comes for all positions of the context, and leaves for the cache's slots."""
    if mask is not None and bias is None and (parts := handwritten.masked_bias(node_of(mask), step.masks)):
        bias, mask = map(tensor_of, parts)
    if mask is None or _without_slices(node_of(mask)) not in step.masks:
        raise UnsupportedError("it builds or changes its attention mask by itself")
    if bias is not None and (bias.dim() != 4 or bias.shape[3] != step.context):
        raise UnsupportedError("its attention's bias doesn't cover the cache")
    if bias is not None and mask.shape[3] < step.context:
        bias = bias.index_select(3, step.masks[_without_slices(node_of(mask))].clamp(min=0).long())
    return mask, bias


def _without_slices(mask: Node) -> Node:
    """Layers that only the last position needs are given the last row of a mask."""
    return mask.args[0] if mask.op == aten.slice.Tensor and mask.args[1] == 2 else mask


AttentionInterface.register(_NAME, attend)
AttentionMaskInterface.register(_NAME, _mask)
