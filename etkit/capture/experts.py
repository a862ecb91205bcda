"""Mixtures of experts, through the interface that transformers' expert layers share. Routers are traced as they are."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.graph.lazy import LazyWeight
from etkit.graph.trace import mixture


def is_stack(module: torch.nn.Module) -> bool:
    """Whether it is one of the layers that `use_experts_implementation` marks."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def routed(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """In the place of such a layer's `forward`."""

    def layer(name: str, number: int, x: Tensor) -> Tensor:
        matrix = part(getattr(experts, name), number)
        bias = part(getattr(experts, f"{name}_bias"), number) if experts.has_bias else None
        return F.linear(x, matrix.T if experts.is_transposed else matrix, bias)

    def expert(number: int, x: Tensor) -> Tensor:
        if experts.has_gate:
            hidden = experts._apply_gate(layer("gate_up_proj", number, x))
        else:
            hidden = experts.act_fn(layer("up_proj", number, x))
        result = layer("down_proj", number, hidden)
        if experts.has_post_expert_norm:
            return experts._apply_post_expert_norm(result, torch.tensor([number]))
        return result

    return mixture(hidden_states, top_k_index, top_k_weights, len(experts.down_proj), expert)


def part(stack: Any, index: int | slice) -> Tensor:
    """One expert's share of a weight, as a weight of its own: it is read, rounded and calibrated by itself."""
    if isinstance(index, slice):
        name, shape = index.start, (index.stop - index.start, *stack.shape[1:])
    else:
        name, shape = index, stack.shape[1:]
    return LazyWeight(f"{stack.key}.{name}", lambda: stack.stored()[index], torch.Size(shape), stack.dtype)


def scattered(rows: Tensor, choices: Tensor, count: int, expert: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Where each choice has a row of its own, [S, k, width], and gets a result of its own."""
    single = choices.reshape(-1, 1)
    results = mixture(rows.flatten(0, 1), single, torch.ones_like(single, dtype=rows.dtype), count, expert)
    return results.reshape(*choices.shape, -1)
