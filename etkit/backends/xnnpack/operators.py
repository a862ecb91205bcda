"""How each operator of a graph is computed inside XNNPACK. A rule that returns None leaves it to a stock kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from etkit.backends.xnnpack import attention, branches, cache, experts, kernels, matrices, nodes, rotary, states
from etkit.backends.xnnpack.delta_rule import delta_rule
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Method, Value
from etkit.backends.xnnpack.nodes import binary, unary
from etkit.backends.xnnpack.scan import scan
from etkit.graph import dims, ops
from etkit.graph.dims import Dim
from etkit.graph.evaluate import fold
from etkit.graph.ir import Node, Several
from etkit.graph.rotation import Rotation
from etkit.quantize.schemes import FLOAT

aten: Any = torch.ops.aten
Rule = Callable[..., Value | None]

# Rules for any node, called with the node's arguments.
_RULES: dict[Any, Rule] = {
    aten.reshape.default: lambda lowering, node, x, shape: nodes.reshape(lowering.method, lowering.value(x), shape),
    aten.linear.default: matrices.linear,
    aten.embedding.default: matrices.embedding,
    ops.attend: attention.attend,
    ops.store: cache.store,
    ops.recall: states.recall,
    ops.keep: states.keep,
    ops.hold: states.hold,
    ops.is_chosen: experts.is_chosen,
    ops.take: experts.take,
    ops.mix: experts.mix,
    ops.pick: lambda lowering, node, call, index: lowering.parts[call][index],
}
# Rules for calls with several results.
_RULES_FOR_SEVERAL: dict[Any, Callable[..., Sequence[Value]]] = {
    ops.delta_rule: delta_rule,
    ops.cond: branches.join,
    ops.scan: lambda *args: scan(lower_node, *args),
}
# Rules for nodes whose tensors XNNPACK can hold.
_FLOAT_RULES: dict[Any, Rule] = {}

_PARTIAL_SUMS = 32

_UNARY = {
    aten.abs.default: "Abs", aten.exp.default: "Exp", aten.floor.default: "Floor", aten.log.default: "Log",
    aten.neg.default: "Negate", aten.rsqrt.default: "ReciprocalSquareRoot", aten.sigmoid.default: "Sigmoid",
    aten.sqrt.default: "SquareRoot", aten.tanh.default: "Tanh",
}  # fmt: skip
_BINARY = {
    aten.add.Tensor: "Add", aten.sub.Tensor: "Subtract", aten.mul.Tensor: "Multiply", aten.mul.Scalar: "Multiply",
    aten.div.Tensor: "Div", aten.minimum.default: "Minimum", aten.maximum.default: "Maximum",
}  # fmt: skip


def lower_node(lowering: Lowering, node: Node) -> None:
    if isinstance(node, Several):
        rule = _RULES_FOR_SEVERAL.get(node.op)
        lowering.parts[node] = rule(lowering, node, *node.args) if rule else kernels.call(lowering, node)
    elif node not in lowering.values:  # or it was computed along with an earlier node
        lowering.values[node] = _by_rule(lowering, node) or kernels.call(lowering, node)[0]
    if node.op == aten.linear.default and lowering.quantization.scheme(node) != FLOAT:
        lowering.rounded[node] = lowering.value(node.args[0]), lowering.value(node)
    elif node.op == aten.topk.default and lowering.quantization.bits < FLOAT.bits:
        lowering.rounded[node] = (lowering.parts[node][1],)
    for user in lowering.users[node] if node.when else ():
        if user.op is ops.mix:
            experts.hand_over(lowering, node, user)


def _by_rule(lowering: Lowering, node: Node) -> Value | None:
    rule = _RULES.get(node.op)
    tensors = [node, *(source for source in node.inputs() if source.shape or not source.fixed)]
    if rule is None and all(map(_fits_xnnpack, tensors)):
        rule = _FLOAT_RULES.get(node.op)
    return rule(lowering, node, *node.args, **node.kwargs) if rule else None


def _fits_xnnpack(tensor: Node) -> bool:
    return tensor.dtype == torch.float32 and 0 < len(tensor.shape) <= nodes.MAX_RANK


def _float_rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _FLOAT_RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _operand(lowering: Lowering, arg: Any) -> Value:
    if isinstance(arg, Node) and arg.shape:
        return lowering.value(arg)
    return lowering.method.constant(torch.tensor([float(fold(arg) if isinstance(arg, Node) else arg)]))


@_float_rule(*_UNARY)
def _unary(lowering: Lowering, node: Node, x: Node) -> Value:
    return unary(lowering.method, _UNARY[node.op], lowering.value(x))


@_float_rule(*_BINARY)
def _binary(lowering: Lowering, node: Node, left: Any, right: Any, alpha: float = 1) -> Value | None:
    if alpha != 1 or dims.is_dynamic(left) or dims.is_dynamic(right):
        return None
    if _BINARY[node.op] in ("Multiply", "Div") and right == 1:
        return lowering.value(left)
    if node.op == aten.add.Tensor and (turned := rotary.of_all_heads(lowering, node)):
        return turned
    return binary(lowering.method, _BINARY[node.op], _operand(lowering, left), _operand(lowering, right))


@_float_rule(aten.relu.default, aten.clamp.default)
def _clamp(lowering: Lowering, node: Node, x: Node, low: Any = None, high: Any = None) -> Value | None:
    if dims.is_dynamic(low) or dims.is_dynamic(high):
        return None
    value = lowering.value(x)
    for kind, limit in (("Maximum", 0 if node.op == aten.relu.default else low), ("Minimum", high)):
        value = value if limit is None else binary(lowering.method, kind, value, limit)
    return value


@_float_rule(aten.pow.Tensor_Scalar)
def _power(lowering: Lowering, node: Node, x: Node, exponent: float) -> Value | None:
    method, value = lowering.method, lowering.value(x)
    if exponent == 3:
        return binary(method, "Multiply", unary(method, "Square", value), value)
    kind = {2: "Square", 0.5: "SquareRoot", -0.5: "ReciprocalSquareRoot"}.get(exponent)
    return unary(method, kind, value) if kind else None


@_float_rule(aten.silu.default)
def _silu(lowering: Lowering, node: Node, x: Node) -> Value:
    return binary(lowering.method, "Multiply", lowering.value(x), unary(lowering.method, "Sigmoid", lowering.value(x)))


@_float_rule(aten.gelu.default)
def _gelu(lowering: Lowering, node: Node, x: Node, approximate: str = "none") -> Value:
    method, value = lowering.method, lowering.value(x)
    if approximate == "none":
        return unary(method, "Gelu", value)
    # XNNPACK has the exact GELU only. The tanh form is x * sigmoid(x * (a + b * x * x)).
    a = 2 * math.sqrt(2 / math.pi)
    inner = binary(method, "Add", binary(method, "Multiply", unary(method, "Square", value), a * 0.044715), a)
    return binary(method, "Multiply", value, unary(method, "Sigmoid", binary(method, "Multiply", inner, value)))


@_float_rule(aten._softmax.default)
def _softmax(lowering: Lowering, node: Node, x: Node, axis: int, half_to_float: bool) -> Value | None:
    return unary(lowering.method, "Softmax", lowering.value(x)) if axis in (-1, len(x.shape) - 1) else None


def _row_sum(method: Method, x: Value, factor: float, plus: float | None = None) -> Value:
    """A reduction is a linear layer with one output: the delegate's format has no other that keeps a dynamic shape."""
    return nodes.linear(method, x, torch.full((1, x.shape[-1]), factor), None if plus is None else torch.tensor([plus]))


@_float_rule(aten.mean.dim, aten.sum.dim_IntList)
def _reduce(
    lowering: Lowering, node: Node, x: Node, axes: Sequence[int] | None, keepdim: bool = False, dtype: Any = None
) -> Value | None:
    if axes not in ((-1,), (len(x.shape) - 1,)) or dims.is_dynamic(x.shape[-1]):
        return None
    [user, *others] = lowering.users[node] or [node]
    adds_a_number = user.op == aten.add.Tensor and isinstance(user.args[1], float) and not user.kwargs
    epsilon = user.args[1] if adds_a_number and not others else None
    factor = 1 / x.shape[-1] if node.op == aten.mean.dim else 1.0
    value = nodes.reshape(lowering.method, _row_sum(lowering.method, lowering.value(x), factor, epsilon), node.shape)
    if epsilon is not None:
        lowering.values[user] = value
    return value


@_float_rule(aten.layer_norm.default)
def _layer_norm(
    lowering: Lowering, node: Node, x: Node, shape: Sequence[int], weight: Node | None = None, bias: Node | None = None,
    epsilon: float = 1e-5, cudnn_enable: bool = False,
) -> Value | None:  # fmt: skip
    if len(shape) != 1:
        return None
    method, value = lowering.method, lowering.value(x)
    blocks = (torch.arange(shape[0]) * _PARTIAL_SUMS // shape[0] == torch.arange(_PARTIAL_SUMS)[:, None]).float()

    def mean(rows: Value, plus: float | None = None) -> Value:
        """In two steps: in one running sum, GPT-2's outlier channels would round the others away."""
        return _row_sum(method, nodes.linear(method, rows, blocks), 1 / shape[0], plus)

    value = binary(method, "Subtract", value, mean(value))
    variance = mean(unary(method, "Square", value), epsilon)
    value = binary(method, "Multiply", value, unary(method, "ReciprocalSquareRoot", variance))
    for kind, parameter in (("Multiply", weight), ("Add", bias)):
        value = value if parameter is None else binary(method, kind, value, lowering.value(parameter))
    return value


@_float_rule(ops.turn)
def _turn(lowering: Lowering, node: Node, x: Node, rotation: Rotation, axis: int) -> Value:
    method, (first, *second) = lowering.method, rotation.factors()
    runs = dims.plain(math.prod(x.shape[:-1]) * (x.shape[-1] // math.prod(rotation.sizes)))
    value = nodes.linear(method, nodes.reshape(method, lowering.value(x), (runs, *rotation.sizes[::-1])), first.T)
    for factor in second:
        value = nodes.linear(method, nodes.permute(method, value, (0, 2, 1)), factor.T)
    return nodes.reshape(method, value, node.shape)


@_float_rule(aten.matmul.default)
def _matmul(lowering: Lowering, node: Node, left: Node, right: Node) -> Value | None:
    if min(len(left.shape), len(right.shape)) < 2:
        return None
    rank = max(len(node.shape), 3)
    padded = functools.partial(_with_rank, lowering, rank=rank)
    return nodes.reshape(lowering.method, nodes.matmul(lowering.method, padded(left), padded(right)), node.shape)


def _with_rank(lowering: Lowering, x: Node, rank: int) -> Value:
    return nodes.reshape(lowering.method, lowering.value(x), (1,) * (rank - len(x.shape)) + x.shape)


@_float_rule(aten.permute.default)
def _permute(lowering: Lowering, node: Node, x: Node, order: Sequence[int]) -> Value:
    return nodes.permute(lowering.method, lowering.value(x), order)


@_float_rule(aten.slice.Tensor)
def _slice(lowering: Lowering, node: Node, x: Node, axis: int, start: Dim, end: Dim, step: int) -> Value | None:
    size, value = node.shape[axis], lowering.value(x)
    is_contiguous = step == 1 and set(x.shape[:axis]) <= {1}
    has_fixed_offset = not any(map(dims.is_dynamic, (start, *x.shape[axis + 1 :])))
    is_worth_a_view = dims.is_dynamic(size) or not lowering.method.is_pending(value)  # a view closes the delegate
    if is_contiguous and has_fixed_offset and is_worth_a_view and not value.constant:
        return lowering.method.view(value, node.shape, start * math.prod(x.shape[axis + 1 :]))
    if step > 1 and axis == len(x.shape) - 1 and x.shape[axis] == size * step and not dims.is_dynamic(size):
        runs = nodes.reshape(lowering.method, value, (*node.shape, step))
        return nodes.reshape(lowering.method, nodes.narrow(lowering.method, runs, axis + 1, start, 1), node.shape)
    if step != 1 or dims.is_dynamic(start) or dims.is_dynamic(size):
        return None
    return nodes.narrow(lowering.method, lowering.value(x), axis, start, size)


@_float_rule(aten.cat.default)
def _cat(lowering: Lowering, node: Node, parts: Sequence[Node], axis: int = 0) -> Value:
    if x := rotary.half_rotated(node):
        return rotary.rotate_half(lowering.method, lowering.value(x))
    return nodes.concatenate(lowering.method, [*map(lowering.value, parts)], axis % len(node.shape))
