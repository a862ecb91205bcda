"""Positions, and the kinds of rotary embedding that change with the length of the sequence.

LongRoPE switches frequencies for the whole sequence once it is longer than a threshold, which one chunk can't know.
The caller says so instead, by passing each position p as -1 - p. Plain positions are valid below the threshold only.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def _rotaries(model: torch.nn.Module, kind: str) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) == kind]


def threshold(model: torch.nn.Module, context: int) -> int | None:
    """The length past which LongRoPE switches, if the context reaches past it."""
    lengths = [
        rotary.config.rope_parameters["original_max_position_embeddings"] for rotary in _rotaries(model, "longrope")
    ]
    return min((length for length in lengths if length < context), default=None)


def checked_positions(cache_position: Tensor, context: int, threshold: int | None) -> Tensor:
    """The positions, through a lookup that fails for one past the limit: the stock runners don't check."""
    if threshold is None:
        return torch.arange(context).index_select(0, cache_position)
    return torch.cat([torch.arange(context).flip(0), torch.arange(threshold)]).index_select(0, cache_position + context)


@contextlib.contextmanager
def adapted(model: torch.nn.Module, cache_position: Tensor, threshold: int | None) -> Iterator[None]:
    def with_switch(forward: Any) -> Any:
        def rotary(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
            # transformers decides by the largest position, so one more is appended that decides for it.
            deciding = (cache_position[None, :1] < 0).long() * (threshold or 0)
            return tuple(table[:, :-1] for table in forward(x, torch.cat([position_ids, deciding], dim=1)))

        return rotary

    with contextlib.ExitStack() as patches:
        for module in _rotaries(model, "longrope") if threshold else []:
            patches.enter_context(mock.patch.object(module, "forward", with_switch(module.forward)))
        # Dynamic scaling starts past the trained length, which the context never exceeds.
        for module in _rotaries(model, "dynamic"):
            patches.enter_context(mock.patch.object(module, "rope_type", "default"))
        yield
