"""Many ways to write one thing, reduced to one while tracing, so that a backend has few operators to know.

Each rewrite is ordinary torch code and is traced in the operator's place. NotImplemented keeps the operator.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.errors import UnsupportedError

aten: Any = torch.ops.aten

REWRITES: dict[Any, Callable[..., Any]] = {}

# Operators that PyTorch would break up, and that backends do better with whole.
KEPT_WHOLE = {aten.linear.default, aten.matmul.default, aten.layer_norm.default}


def rewrites(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update(dict.fromkeys(operators, function))
        return function

    return register


@rewrites(aten._unsafe_view.default, aten.view_copy.default)
def _view_copy(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.clone().view(shape)


# PyTorch would choose between a view and a copy for these, by the strides of a fake tensor.
@rewrites(aten.flatten.using_ints, aten.ravel.default)
def _flatten(x: Tensor, first: int = 0, last: int = -1) -> Tensor:
    first, last = first % max(x.dim(), 1), last % max(x.dim(), 1)
    return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


@rewrites(aten.reshape_as.default)
def _reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@rewrites(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.dim() + 1
    return x.reshape(*x.shape[:dim], 1, *x.shape[dim:])


@rewrites(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    named = [dim] if isinstance(dim, int) else dim
    axes = range(x.dim()) if named is None else [axis % x.dim() for axis in named]
    return x.reshape([n for d, n in enumerate(x.shape) if d not in axes or n != 1])


@rewrites(aten.transpose.int, aten.t.default)
def _transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.dim()))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rewrites(aten.select.int)
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    start = index + x.shape[dim] if index < 0 else index
    return aten.slice(x, dim, start, start + 1).squeeze(dim)


@rewrites(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rewrites(aten.split_with_sizes.default, aten.split.Tensor)
def _split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = itertools.accumulate(sizes) if isinstance(sizes, Sequence) else range(sizes, x.shape[dim] + sizes, sizes)
    return [aten.slice(x, dim, start, end) for start, end in itertools.pairwise([0, *ends])]


@rewrites(aten.stack.default)
def _stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


@rewrites(aten.cat.default)
def _cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    filled = [part for part in parts if not _is_empty(part)]
    if len(filled) == 1:
        return filled[0].clone()
    return torch.cat(filled, dim) if len(filled) < len(parts) else NotImplemented


def _is_empty(x: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in x.shape)


def _full(fill: int) -> Callable[..., Tensor]:
    def full(x: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return torch.full(x.shape if shape is None else tuple(shape), fill, dtype=dtype or x.dtype)

    return full


REWRITES.update(dict.fromkeys([aten.new_zeros.default, aten.zeros_like.default], _full(0)))
REWRITES.update(dict.fromkeys([aten.new_empty.default, aten.empty_like.default], _full(0)))
REWRITES.update(dict.fromkeys([aten.new_ones.default, aten.ones_like.default], _full(1)))


@rewrites(aten.copy.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


@rewrites(aten.zero.default)
def _zero(x: Tensor) -> Tensor:
    return torch.zeros_like(x)


@rewrites(aten.mm.default, aten.bmm.default)
def _product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


@rewrites(aten.addmm.default)
def _addmm(bias: Tensor, x: Tensor, weight: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return F.linear(x, weight.t(), bias) if beta == alpha == 1 and bias.dim() == 1 else NotImplemented


@rewrites(aten.baddbmm.default)
def _baddbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    scaled = left @ right * alpha
    return scaled + (bias if beta == 1 else bias * beta) if beta else scaled


@rewrites(aten.max.dim)
def _max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """Routers choose by it too, and all their choices are to be one operator."""
    return tuple(part if keepdim else part.squeeze(dim) for part in x.topk(1, dim))


@rewrites(aten._grouped_mm.default)
def _grouped_product(*args: Any, **kwargs: Any) -> Tensor:
    raise UnsupportedError("its experts don't go through transformers' interface for them")


@rewrites(aten.sum.default)
def _sum(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.flatten().sum(0, dtype=dtype)


@rewrites(aten.rsub.Scalar)
def _rsub(x: Tensor, other: float, alpha: float = 1) -> Tensor:
    return x * -alpha + other


@rewrites(aten.softplus.default)
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return x.clamp(min=0) + torch.log1p(torch.exp(x.abs() * -beta)) / beta


@rewrites(aten.log_sigmoid.default)
def _log_sigmoid(x: Tensor) -> Tensor:
    return -F.softplus(-x)


@rewrites(aten.logsumexp.default)
def _log_sum_exp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    largest = x.amax(dim, keepdim=True)
    result = (x - largest).exp().sum(dim, keepdim=True).log() + largest
    return result if keepdim else result.squeeze(dim)


@rewrites(aten.linalg_vector_norm.default)
def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if dim is None or order not in (1, 2):
        return NotImplemented
    x = x.to(dtype or x.dtype)
    return x.abs().sum(dim, keepdim) if order == 1 else x.pow(2).sum(dim, keepdim).sqrt()


@rewrites(aten.std.correction)
def _deviation(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    if dim is None or correction != 0:
        return NotImplemented
    return (x - x.mean(dim, keepdim=True)).pow(2).mean(dim, keepdim).sqrt()


@rewrites(aten.clamp.Tensor)
def _clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


@rewrites(aten.glu.default)
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@rewrites(aten.rms_norm.default)
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    mean = x.float().pow(2).mean(tuple(range(-len(shape), 0)), keepdim=True)
    normed = (x.float() * torch.rsqrt(mean + (torch.finfo(x.dtype).eps if eps is None else eps))).to(x.dtype)
    return normed if weight is None else normed * weight


@rewrites(aten.batch_norm.default)
def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, training: bool, momentum: float,
    eps: float, cudnn: bool,
) -> Tensor:  # fmt: skip
    scale = weight * torch.rsqrt(variance + eps)
    shape = (-1, *[1] * (x.dim() - 2))
    return x * scale.reshape(shape) + (bias - mean * scale).reshape(shape)


@rewrites(aten.convolution.default)
def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
) -> Any:  # fmt: skip
    """The convolutions of language models are linear layers over patches, or short sums over time."""
    kernel = list(weight.shape[2:])
    if transposed or set(dilation) != {1}:
        return NotImplemented
    if len(kernel) == 1 and (groups == 1 or groups == x.shape[1] == weight.shape[0]):
        return _convolution_over_time(x, weight, bias, stride[0], padding[0], depthwise=groups > 1)
    if groups == 1 and list(stride) == kernel and not any(padding):
        return _convolution_over_patches(x, weight, bias)
    if groups == 1 and len(kernel) == 2:
        return _convolution_over_area(x, weight, bias, stride, padding)
    return NotImplemented


def _convolution_over_time(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, depthwise: bool
) -> Tensor:
    rows = x.transpose(1, 2)  # [B, T, channels]
    if padding:
        rows = F.pad(rows, (0, 0, padding, padding))
    taps = _taps(rows, 1, weight.shape[2], stride)
    if not depthwise:
        return F.linear(torch.cat(taps, -1), weight.transpose(1, 2).flatten(1), bias).transpose(1, 2)
    terms = [tap * weight[:, 0, index] for index, tap in enumerate(taps)] + ([] if bias is None else [bias])
    return sum(terms[1:], terms[0]).transpose(1, 2)


def _convolution_over_area(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """A linear layer for each row of the kernel, which needs less memory than one for all."""
    pixels = F.pad(x.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    terms = []
    for row, lines in enumerate(_taps(pixels, 1, weight.shape[2], stride[0])):
        windows = torch.cat(_taps(lines, 2, weight.shape[3], stride[1]), -1)
        terms.append(F.linear(windows, weight[:, :, row].transpose(1, 2).flatten(1), None if row else bias))
    return sum(terms[1:], terms[0]).permute(0, 3, 1, 2)


def _taps(x: Tensor, axis: int, width: int, stride: int) -> list[Tensor]:
    """What each tap of a kernel meets along `axis`."""
    return [aten.slice(x, axis, tap, x.shape[axis] - (width - 1 - tap), stride) for tap in range(width)]


def _convolution_over_patches(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    kernel = weight.shape[2:]
    grid = [size // width for size, width in zip(x.shape[2:], kernel, strict=True)]
    if math.prod(grid) > 1:
        for axis, (count, width) in enumerate(zip(grid, kernel, strict=True), 2):
            x = x.narrow(axis, 0, count * width)
        x = x.reshape(*x.shape[:2], *itertools.chain(*zip(grid, kernel, strict=True)))
        x = x.permute(0, *range(2, x.dim(), 2), 1, *range(3, x.dim(), 2))
    return F.linear(x.reshape(x.shape[0], *grid, -1), weight.flatten(1), bias).movedim(-1, 1)
