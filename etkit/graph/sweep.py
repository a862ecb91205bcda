"""Run many calls of a graph together, a node at a time, so that each weight is read once."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.graph import ops
from etkit.graph.evaluate import Call, fold, reaching, row_blocks
from etkit.graph.ir import Graph, Node, State
from etkit.graph.patterns import bias_of
from etkit.graph.products import product

aten: Any = torch.ops.aten

Inputs = Sequence[Tensor]  # of one call
Compute = Callable[[Node, Sequence[Call]], None]


def rows_of(calls: Sequence[Call], node: Node) -> Tensor:
    """A node's values in all calls, as one matrix."""
    return torch.cat([call.values[node].reshape(-1, node.shape[-1]) for call in calls])


def linear(node: Node, rows: Tensor, matrix: Iterable[Tensor]) -> Tensor:
    """A linear node's result for `rows`, with the given blocks of rows in its matrix's place."""
    parts = [product(rows, block) for block in matrix]
    return with_bias(node, parts[0] if len(parts) == 1 else torch.cat(parts, 1))


def with_bias(node: Node, products: Tensor) -> Tensor:
    bias = bias_of(node)
    return products.add_(fold(bias)) if bias else products


def distribute(node: Node, calls: Sequence[Call], rows: Tensor) -> None:
    """Give each call its rows of a linear node's result."""
    shapes = [call.values[node.args[0]].shape[:-1] for call in calls]
    for call, shape, part in zip(calls, shapes, rows.split([shape.numel() for shape in shapes]), strict=True):
        call.values[node] = part.reshape(*shape, rows.shape[1])


def compute_linear(node: Node, calls: Sequence[Call], matrix: Iterable[Tensor]) -> None:
    distribute(node, calls, linear(node, rows_of(calls, node.args[0]), matrix))


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, *extras: Any) -> Tensor:
    """`ops.attend`, without holding all scores at once where PyTorch can."""
    if any(extra is not None for extra in extras) or len(query) != len(keys) or query.dtype != torch.float32:
        return ops.attend(query, keys, values, mask, *extras)
    visible = None if mask is None else mask[..., : keys.shape[2]]
    by_head = query.transpose(1, 2)
    return F.scaled_dot_product_attention(by_head, keys, values, visible, scale=1, enable_gqa=True).transpose(1, 2)


def compute(node: Node, calls: Sequence[Call]) -> None:
    """One node for every call, as the graph defines it."""
    is_layer = node.op == aten.linear.default and all(arg.fixed for arg in node.inputs()[1:])
    if is_layer and not node.args[0].fixed and node.dtype == torch.float32:
        compute_linear(node, calls, row_blocks(node.args[1]))
        return
    if node.op is ops.attend and not any(source.fixed for source in node.inputs()):
        for call in calls:
            args: list[Any] = [call.values[arg] if isinstance(arg, Node) else arg for arg in node.args]
            call.values[node] = attend(*args)
        return
    fixed = fold if node.op == aten.embedding.default else functools.cache(fold)
    for call in calls:
        call.compute(node, fixed)


@torch.inference_mode()
def sweep(graph: Graph, sequences: Sequence[Sequence[Inputs]], compute: Compute = compute) -> list[list[Tensor]]:
    """The results of every call. The calls of a sequence follow each other from position 0, and share their states."""
    memories: list[dict[State, Tensor]] = [{} for _ in sequences]
    calls: list[Call] = []
    for own, memory in zip(sequences, memories, strict=True):
        calls += [Call(graph, inputs, memory, number) for number, inputs in enumerate(own, len(calls))]
    last_uses = graph.last_uses()
    for run in _runs(graph):
        if run[0].op is ops.store:
            for own, memory in zip(sequences, memories, strict=True):
                memory[run[0].args[0]] = _empty_cache(run[0].args[0], sum(inputs[0].shape[1] for inputs in own))
        groups = [calls] if len(run) == 1 else [[call] for call in calls]
        for group in groups:
            for node in run:
                if reached := reaching(group, node):
                    compute(node, reached)
                for call in group:
                    call.release(last_uses[node])
        for memory in memories:
            memory.clear()
    return [call.results() for call in calls]


def _empty_cache(state: State, positions: int) -> Tensor:
    """Only as many slots as will be written: the context may be far longer."""
    batch, heads, slots, size = state.shape
    return torch.zeros(batch, heads, min(slots, positions), size, dtype=state.dtype)


def _runs(graph: Graph) -> Iterator[list[Node]]:
    """Single nodes; and those from a state's recall to its keep, which one call has to finish before the next."""
    run: list[Node] = []
    recalled = set()
    for node in graph.nodes:
        run.append(node)
        if node.op is ops.recall:
            recalled.add(node.args[0])
        elif node.op is ops.keep:
            recalled.discard(node.args[0])
        if not recalled:
            yield run
            run = []
