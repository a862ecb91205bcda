"""The operators that etkit adds to ATen's. These definitions are their meaning; a backend may have faster forms."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from etkit.graph.ir import State
from etkit.graph.products import product
from etkit.graph.rotation import Rotation

TokenStep = Callable[..., tuple[Tensor, Tensor]]  # of the state, one token's inputs and the shared ones


def pick(results: Sequence[Tensor], index: int) -> Tensor:
    """One result of a call that has several."""
    return results[index]


def cond(predicate: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results of the branch that ran. The other's nodes are skipped: see `Node.when`."""
    return if_true if predicate else if_false


def store(cache: Tensor, new: Tensor, position: Tensor, slot: Tensor) -> Tensor:
    """The cache [1, heads, slots, size] with `new` [1, heads, S, size] written to it."""
    return cache.index_copy(2, slot, new)


def recall(state: Tensor, position: Tensor) -> Tensor:
    """A recurrent state as the last call left it; zeros at position 0, since a runner's reset clears nothing."""
    return torch.where(position[0] == 0, torch.zeros_like(state), state)


def keep(state: Tensor, new: Tensor) -> Tensor:
    """Leave `new` for the next call to recall."""
    return new.clone()


def hold(state: Tensor, new: Tensor, is_new: Tensor) -> Tensor:
    """What the latest call with `is_new` computed. `new` lies in that branch, so other calls skip it."""
    return new if is_new else state


def attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, softcap: float | None, bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Grouped-query attention of a scaled query [B, S, heads, size] over keys and values [B, heads, slots, size].

    `bias` is [1, heads, 1 or S, slots]. `sinks` [1, heads, S, 1] are the scores of one more key, whose value is zero.
    All is in float32 whatever the model's type, as half precision overflows.
    """
    groups, slots = keys.shape[1:3]
    scores = query.float().transpose(1, 2).unflatten(1, (groups, -1)) @ keys.float().transpose(2, 3).unsqueeze(2)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias[..., :slots].unflatten(1, (groups, -1))
    if mask is not None:
        scores = scores + mask[..., :slots]
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.unflatten(1, (groups, -1)))
    return (weights @ values.float().unsqueeze(2)).flatten(1, 2).transpose(1, 2).to(query.dtype)


def is_chosen(choices: Tensor, expert: int) -> Tensor:
    """Whether any token chose this expert. `choices` is [S, k]."""
    return (choices == expert).any()[None]


def take(rows: Tensor, choices: Tensor, expert: int) -> Tensor:
    """The rows of the tokens that chose this expert. Their number is the size ROUTED, until the next expert's."""
    return rows.index_select(0, (choices == expert).nonzero()[:, 0])


def mix(choices: Tensor, weights: Tensor, results: Sequence[Tensor | None]) -> Tensor:
    """For each token, the weighted sum of its experts' results. One whose branch didn't run is None."""
    computed = {expert: rows for expert, rows in enumerate(results) if rows is not None}
    first = next(iter(computed.values()))
    total = first.new_zeros(choices.shape[0], first.shape[1])
    for expert, rows in computed.items():
        tokens, ranks = (choices == expert).nonzero().unbind(1)
        total = total.index_add(0, tokens, rows * weights[tokens, ranks, None])
    return total


def scan(
    token_step: TokenStep, state: Tensor, sequences: Sequence[Tensor], shared: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """A recurrence over the first axis of `sequences`: each token's output, and the last state."""
    outputs = []
    for token in zip(*(sequence.split(1) for sequence in sequences), strict=True):
        output, state = token_step(state, *token, *shared)
        outputs.append(output)
    return torch.cat(outputs), state


def delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule on [1, heads, S, size] inputs: its output, and the new state."""
    rows = []
    for step in range(query.shape[2]):
        at = slice(step, step + 1)
        state = state * decay[:, :, at, None]
        error = (value[:, :, at] - key[:, :, at] @ state) * beta[:, :, at, None]
        state = state + key[:, :, at].transpose(2, 3) @ error
        rows.append(query[:, :, at] @ state)
    return torch.cat(rows, dim=2), state


def turn(x: Tensor, rotation: Rotation, axis: int) -> Tensor:
    """Rotate the last axis; or, for `axis` 0, a matrix's first."""
    first, *second = rotation.factors()
    if axis:
        rows = product(x.reshape(-1, len(first)), first.T)
        for factor in second:
            rows = product(rows.reshape(-1, len(factor), len(first)).mT.reshape(-1, len(factor)), factor.T)
    else:
        rows = first.T @ x.reshape(-1, len(first), x.shape[1])
        for factor in second:
            rows = factor.T @ rows.transpose(0, 1)
    return rows.reshape(x.shape)


def written_state(op: object, args: tuple[object, ...]) -> State | None:
    """The state that a call's result replaces, if any."""
    return args[0] if op in (store, keep, hold) and isinstance(args[0], State) else None
