"""A mixture of experts. The tokens' choices are sorted by expert, so that each expert finds its own in one run.

An expert that no token chose is jumped over. The others leave each row of their results in the place of its choice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch

from etkit.backends.xnnpack import nodes
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Value
from etkit.graph import dims, ops
from etkit.graph.dims import ROUTED
from etkit.graph.ir import Node

_END = sympy.Symbol("end", integer=True, positive=True)  # of the running expert's choices, among the sorted ones


@dataclass
class _Routing:
    places: Value  # of all choices, sorted by expert
    tokens: Value  # that made them
    counts: Value  # for each expert
    ends: Value
    is_chosen: Value


def _routing(lowering: Lowering, choices: Node) -> _Routing:
    def make() -> _Routing:
        method, (length, each) = lowering.method, choices.shape
        experts = 1 + max(user.args[1] for user in lowering.users[choices] if user.op is ops.is_chosen)
        total = length * each

        def call(name: str, *args: object, size: dims.Dim = total, dtype: torch.dtype = torch.int64) -> Value:
            return method.kernel(f"aten::{name}", *args, out=Value((size,), dtype))

        flat = method.view(lowering.value(choices), (total,))
        keys = call("add.out", call("arange.out", total), flat, dims.evaluate(total, method.bounds))
        unused, places = Value((total,), torch.int64), Value((total,), torch.int64)
        method.kernel("aten::topk.values", keys, total, 0, False, True, out=(unused, places))  # there is no sort
        zeros = method.constant(torch.zeros(experts, dtype=torch.int64))
        counts = call("scatter_add.out", zeros, 0, flat, call("full.out", [total], 1), size=experts)
        return _Routing(
            places=places,
            tokens=call("div.Scalar_mode_out", places, each, "floor"),
            counts=counts,
            ends=call("cumsum.out", counts, 0, None, size=experts),
            is_chosen=call("gt.Scalar_out", counts, 0, size=experts, dtype=torch.bool),
        )

    return lowering.once(("routing", choices), make)


def is_chosen(lowering: Lowering, node: Node, choices: Node, expert: int) -> Value:
    return lowering.method.view(_routing(lowering, choices).is_chosen, (1,), expert)


def take(lowering: Lowering, node: Node, rows: Node, choices: Node, expert: int) -> Value:
    method, routing = lowering.method, _routing(lowering, choices)
    for symbol, table in ((ROUTED, routing.counts), (_END, routing.ends)):
        method.symbols[symbol] = method.scalar_kernel("aten::_local_scalar_dense", method.view(table, (1,), expert))
    tokens = _own(lowering, routing.tokens)
    return method.kernel("aten::index_select.out", lowering.value(rows), 0, tokens, out=Value(node.shape, node.dtype))


def _own(lowering: Lowering, table: Value) -> Value:
    """The running expert's entries."""
    own = Value((ROUTED,), table.dtype)
    return lowering.method.kernel("aten::slice_copy.Tensor_out", table, 0, _END - ROUTED, _END, 1, out=own)


def hand_over(lowering: Lowering, result: Node, mixture: Node) -> None:
    """Copy the running expert's result to where `mix` reads it."""
    method, places = lowering.method, _own(lowering, _routing(lowering, mixture.args[0]).places)
    rows = method.view(lowering.value(result), (1, ROUTED, 1, result.shape[1]))
    args = rows, _by_choice(lowering, mixture), 0, method.view(places, (1, ROUTED))
    method.kernel("llama::update_cache_with_indices.out", *args, out=Value((1,), result.dtype))


def _by_choice(lowering: Lowering, mixture: Node) -> Value:
    most = dims.elements(mixture.args[0].shape, lowering.method.bounds)
    return lowering.once(("by choice", mixture), lambda: Value((1, most, 1, mixture.shape[1]), mixture.dtype))


def mix(lowering: Lowering, node: Node, choices: Node, weights: Node, results: Sequence[Node]) -> Value:
    method, (length, each) = lowering.method, choices.shape
    rows = method.view(_by_choice(lowering, node), (length, each, node.shape[1]))
    shares = method.view(lowering.value(weights), (length, 1, each))
    return nodes.reshape(method, nodes.matmul(method, shares, rows), node.shape)
