"""XNNPACK's operators, as functions that add a node to a method's open delegate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etkit.backends.xnnpack.method import Method, Value
from etkit.graph import dims
from etkit.graph.dims import Shape
from etkit.quantize.schemes import Quantized

NO_VALUE = 0xFFFFFFFF
MAX_RANK = 6
_TRANSPOSE_RIGHT = 1
_MOST_PARTS = 5


def unary(method: Method, kind: str, x: Value) -> Value:
    return method.xnn(kind, {"input_id": x}, Value(x.shape, x.dtype))


def convert(method: Method, x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else method.xnn("Convert", {"input_id": x}, Value(x.shape, dtype))


def binary(method: Method, kind: str, left: Value, right: Value | float) -> Value:
    if not isinstance(right, Value):
        right = method.constant(torch.tensor([right], dtype=left.dtype))
    return method.xnn(
        kind, {"input1_id": left, "input2_id": right}, Value(_broadcast(left.shape, right.shape), left.dtype)
    )


def matmul(method: Method, left: Value, right: Value, transpose_right: bool = False) -> Value:
    shape = (*_broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-2 if transpose_right else -1])
    inputs = {"input1_id": left, "input2_id": right}
    return method.xnn("BatchMatrixMultiply", inputs, Value(shape, left.dtype), flags=_TRANSPOSE_RIGHT * transpose_right)


def reshape(method: Method, x: Value, shape: Shape) -> Value:
    """A node inside the open delegate, where XNNPACK can infer one size; otherwise a free view."""
    if tuple(shape) == x.shape:
        return x
    if not method.is_pending(x) or sum(map(dims.is_dynamic, shape)) > 1 or not 0 < len(shape) <= MAX_RANK:
        return method.view(x, shape)
    if heads := _narrowed_in_heads(method, x, shape):
        return heads
    output = Value(tuple(shape), x.dtype)
    return method.xnn("StaticReshape", {"input_id": x}, output, num_dims=len(shape), new_shape=_inferred(shape))


def _narrowed_in_heads(method: Method, x: Value, shape: Shape) -> Value | None:
    """Columns of a finished tensor, divided into heads, are some heads of a view of it."""
    axis, size = len(x.shape) - 1, shape[-1]
    columns = narrowed_from(method, x, axis)
    if columns is None or tuple(shape[:-2]) != x.shape[:-1] or any(map(dims.is_dynamic, shape[-2:])):
        return None
    whole, start = columns
    if method.is_pending(whole) or whole.constant or dims.is_dynamic(whole.shape[-1]):
        return None
    if start % size or whole.shape[-1] % size:
        return None
    heads = method.view(whole, (*x.shape[:-1], whole.shape[-1] // size, size))
    return narrow(method, heads, axis, start // size, shape[-2])


def finished(method: Method, x: Value) -> Value:
    """Close the open delegate. If `x` is a reshape there, a view takes its place."""
    last = method.maker(x, "StaticReshape")
    method.flush()
    return method.view(last.inputs["input_id"], x.shape) if last else x


def permute(method: Method, x: Value, order: Sequence[int]) -> Value:
    output = Value(tuple(x.shape[axis] for axis in order), x.dtype)
    return method.xnn("StaticTranspose", {"input_id": x}, output, num_dims=len(order), perm=list(order))


def narrow(method: Method, x: Value, axis: int, start: int, size: int) -> Value:
    if size == x.shape[axis]:
        return x
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    offsets = [start if index == axis else 0 for index in range(len(shape))]
    options = {"num_dims": len(shape), "offsets": offsets, "sizes": _inferred(shape)}
    return method.xnn("StaticSlice", {"input_id": x}, Value(shape, x.dtype), **options)


def narrowed_from(method: Method, x: Value, axis: int) -> tuple[Value, int] | None:
    """The tensor of which the open delegate takes `x` as a part along `axis`, and where that starts."""
    node = method.maker(x, "StaticSlice")
    if node is None or node.inputs["input_id"].shape[axis] == x.shape[axis]:
        return None
    return node.inputs["input_id"], node.options["offsets"][axis]


def concatenate(method: Method, parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS:
        runs = [parts[start : start + _MOST_PARTS] for start in range(0, len(parts), _MOST_PARTS)]
        return concatenate(method, [concatenate(method, run, axis) for run in runs], axis)
    shape = (*parts[0].shape[:axis], dims.plain(sum(part.shape[axis] for part in parts)), *parts[0].shape[axis + 1 :])
    inputs = {f"input{number}_id": part for number, part in enumerate(parts, 1)}
    return method.xnn(f"Concatenate{len(parts)}", inputs, Value(shape, parts[0].dtype), axis=axis)


def quantize_rows(method: Method, x: Value) -> Value:
    """`x` in int8, with a range for each row, as a quantized linear layer takes it."""
    packed = {"datatype": "qdint8", "quantization": ("PerTokenDynamicQuant", {"num_nonbatch_dims": 1})}
    return method.xnn("Convert", {"input_id": x}, Value(x.shape, torch.int8, packed=packed))


def linear(method: Method, x: Value, weight: Tensor | Quantized, bias: Tensor | None = None) -> Value:
    shape = (len(weight.data), x.shape[-1])
    inputs = {"input1_id": x, "filter_id": _packed(method, weight, shape)}
    if bias is not None:
        inputs["bias_id"] = _packed(method, bias, shape[:1])
    options = {"bias_id": NO_VALUE} if bias is None else {}
    return method.xnn("FullyConnected", inputs, Value((*x.shape[:-1], shape[0]), torch.float32), **options)


def _packed(method: Method, weight: Tensor | Quantized, shape: Shape) -> Value:
    if isinstance(weight, Tensor):
        return Value(shape, torch.float32, packed={"datatype": "fp32", "data": method.writer.named(weight)})
    group = weight.scheme.group
    options = {"scale": [], "channel_dim": 0, "num_scales": weight.scales.numel()}
    scales = method.writer.named(weight.scales)
    quantization = ("PerChannelGroupQuant", options | {"group_size": group}) if group else ("PerChannelQuant", options)
    packed = {
        "datatype": "qbint4" if group else f"qcint{weight.scheme.bits}",
        "quantization": quantization,
        "data": method.writer.named(weight.data, packed_with=f"{weight.scheme} {scales[0]}"),
        "scales": scales,
    }
    return Value(shape, torch.int8, packed=packed)


def _broadcast(left: Shape, right: Shape) -> Shape:
    rank = max(len(left), len(right))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (left, right)]
    return tuple(b if a == 1 else a for a, b in zip(*padded, strict=True))


def _inferred(shape: Shape) -> list[int]:
    """XNNPACK takes 0 for a size that follows from the input."""
    return [0 if dims.is_dynamic(dim) else dim for dim in shape]
