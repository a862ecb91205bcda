"""The recurrences of transformers' models, which loop over the sequence there, in forms that take any length.

Each takes the place of the function of its name, in every model that has one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.capture.step import current_step
from etkit.graph import ops
from etkit.graph.trace import emit_several

Results = tuple[Tensor, Tensor]  # for each token, and the state after the last


def _decayed_sums(state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor) -> Results:
    """Each token's query times a state that decays and gains `key^T value`, for all tokens at once (Dao and Gu 2024).

    `query` and `key` are [groups, 1, S, size], `value` [groups, heads, S, size], `log_decay` [groups, heads, S, 1].
    """
    token = torch.arange(query.shape[2], dtype=torch.float32)
    is_seen = (token[:, None] - (token - 1)).clamp(0, 1)
    since_start = is_seen @ log_decay
    between = (since_start - since_start.mT).clamp(max=0).exp()
    output = (query @ key.mT * is_seen * between) @ value + since_start.exp() * (query @ state)
    in_all = since_start[:, :, -1:]
    return output, state * in_all.exp() + key.mT @ (value * (in_all - since_start).exp())


def _mamba2(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, dt_bias: Tensor | None = None,
    dt_softplus: bool = False, dt_limit: tuple[float, float] = (0, math.inf), **options: Any,
) -> Results:  # fmt: skip
    (_, length, heads, size), groups = x.shape, B.shape[2]
    dt = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)[..., None]

    def by_head(tensor: Tensor) -> Tensor:
        return tensor.float().reshape(length, groups, -1, tensor.shape[-1]).permute(1, 2, 0, 3)

    inputs = [*map(by_head, (C, B, x * dt, A[:, None] * dt))]
    shape = groups, heads // groups, B.shape[3], size
    output, state = current_step().recur(shape, lambda state: _decayed_sums(state, *inputs))
    output = output.permute(2, 0, 1, 3).reshape(x.shape)
    return output if D is None else output + x * D[:, None], state


def _mamba(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, z: Tensor | None = None,
    delta_bias: Tensor | None = None, delta_softplus: bool = False, **options: Any,
) -> Results:  # fmt: skip
    """Every element of its state decays at a rate of its own, so the tokens go one by one."""
    rows, dt, B, C = (tensor[0].T.float() for tensor in (x, dt, B, C))
    dt = _time_steps(dt, delta_bias, delta_softplus)
    output, state = _scanned(_mamba_token, A.T.shape, [rows * dt, dt, B, C], [A.T])
    output = output if D is None else output + rows * D
    output = output if z is None else output * F.silu(z[0].T)
    return output.T[None], state


def _mamba_token(state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor) -> Results:
    state = state * (A * dt).exp() + B.T * x
    return C @ state, state


def _scanned(
    token_step: ops.TokenStep, shape: Sequence[int], sequences: Sequence[Tensor], shared: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    """The output has the shape of the first sequence."""

    def scan(state: Tensor) -> list[Tensor]:
        return emit_several(ops.scan, token_step, state, sequences, shared, like=[sequences[0], state])

    return current_step().recur(shape, scan)


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return F.softplus(dt) if softplus else dt


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> Results:  # fmt: skip
    """`g` is the log of a decay for each head, or for each channel of its keys."""
    heads, size = value.shape[2:]

    def prepared(x: Tensor, scale: float) -> Tensor:
        x = x.float()
        if use_qk_l2norm_in_kernel:
            x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
        return torch.stack([x * scale] * (heads // x.shape[2]), dim=3).flatten(2, 3)

    query, key, decay = prepared(query, query.shape[-1] ** -0.5), prepared(key, 1), g.float().exp()
    shape = 1, heads, key.shape[-1], size
    if g.dim() == 4:
        output, state = _scanned(_delta_token, shape, [x[0].float() for x in (value, query, key, decay, beta)])
        return output[None].to(value.dtype), state
    inputs = [x.float().transpose(1, 2) for x in (query, key, value, decay, beta)]
    output, state = current_step().recur(
        shape, lambda state: emit_several(ops.delta_rule, state, *inputs, like=[inputs[2], state])
    )
    return output.transpose(1, 2).to(value.dtype), state


def _delta_token(state: Tensor, value: Tensor, query: Tensor, key: Tensor, decay: Tensor, beta: Tensor) -> Results:
    state = state * decay[..., None]
    error = (value[:, :, None] - key[:, :, None] @ state) * beta[..., None, None]
    state = state + key[..., None] * error
    return (query[:, :, None] @ state)[:, :, 0], state


BY_NAME: dict[str, Callable[..., Results]] = {
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
}
