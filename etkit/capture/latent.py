"""Latent attention, with the small cache that it was made for (DeepSeek-V2, 2024).

transformers expands the cached latents to keys and values for every head. Here that layer is applied to the queries
and to attention's results instead, and all heads attend to the latents themselves.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def is_latent(module: torch.nn.Module) -> bool:
    return hasattr(module, "expand_kv") and getattr(getattr(module, "kv_b_proj", None), "bias", True) is None


def unexpanded(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """In `expand_kv`'s place. One tensor is both keys and values, so one cache holds it."""
    joined = torch.cat([latent, rotary], -1)
    return joined, joined


def queries(module: Any, query: Tensor) -> Tensor:
    """[1, S, heads, size], in the latents' terms."""
    size = module.qk_nope_head_dim
    by_head = zip(query[..., :size].split(1, 2), _matrices(module), strict=True)
    latent = torch.cat([F.linear(head, matrix[:size].T) for head, matrix in by_head], 2)
    return torch.cat([latent, query[..., size:]], -1)


def values(module: Any, attended: Tensor) -> Tensor:
    """Attention's result [1, S, heads, size], from the latents' terms."""
    by_head = zip(attended[..., : module.kv_b_proj.in_features].split(1, 2), _matrices(module), strict=True)
    return torch.cat([F.linear(head, matrix[module.qk_nope_head_dim :]) for head, matrix in by_head], 2)


def _matrices(module: Any) -> list[Tensor]:
    return module.kv_b_proj.weight.split(module.qk_nope_head_dim + module.v_head_dim)
