"""Record what a function of tensors computes, without reading a weight. The result is exact, or it is refused."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from etkit.errors import NEEDS_FAMILY, UnsupportedError, first_line
from etkit.graph import dims, ops
from etkit.graph.complex_numbers import make_real
from etkit.graph.dims import ROUTED, Size
from etkit.graph.evaluate import fold
from etkit.graph.ir import INPUT, Condition, Graph, Node, TensorType, leaves
from etkit.graph.recorder import Recorder, TorchCalls
from etkit.graph.sweep import sweep

Results = Tensor | Sequence[Tensor]

_recorder: ContextVar[Recorder] = ContextVar("recorder")
_SAME = 1e-4  # of a result's size


def trace(
    function: Callable[..., Results], types: Sequence[TensorType], sizes: Mapping[Size, range], model: torch.nn.Module
) -> Graph:
    """The graph of `function` for inputs of `types`, at every value of `sizes`. `model` lends its modules' names."""
    recorder = Recorder(sizes)
    inputs = [Node(INPUT, (), tensor.shape, tensor.dtype) for tensor in types]
    token = _recorder.set(recorder)
    try:
        with torch.inference_mode(), recorder.naming(model), TorchCalls(recorder), recorder:
            outputs = _nodes_of(function(*map(recorder.tensor, inputs)))
        recorder.check_sizes()
        graph = recorder.builder.graph(inputs, outputs, sizes)
        make_real(graph)
        _bound_routed_rows(graph)
        for size, module in recorder.branches_for_one.items():
            others = {other: values for other, values in sizes.items() if other != size}
            if not _agree(graph, trace(function, [_with_one(tensor, size) for tensor in types], others, model)):
                recorder.builder.module = module
                raise UnsupportedError(f"it branches on {dims.described(size)}, and computes something else for 1")
    except Exception as error:
        where = recorder.builder.module
        place = f"{where} ({type(model.get_submodule(where)).__name__})" if where else type(model).__name__
        raise UnsupportedError(f"Can't export {place}: {first_line(error)}.", NEEDS_FAMILY) from error
    finally:
        _recorder.reset(token)
    return graph


def _bound_routed_rows(graph: Graph) -> None:
    """The best k of a token are k experts. Choices that are computed further may name one expert k times."""
    graph.sizes.pop(ROUTED, None)
    most = 0
    for choices in (node.args[0] for node in graph.nodes if node.op is ops.mix):
        source = choices.args[0] if choices.op == torch.ops.aten.reshape.default else choices
        is_distinct = source.op is ops.pick and source.args[0].op == torch.ops.aten.topk.default
        most = max(most, dims.elements(source.shape[:-1] if is_distinct else source.shape, graph.bounds))
    if most:
        graph.sizes[ROUTED] = range(1, most + 1)


def _with_one(tensor: TensorType, size: Size) -> TensorType:
    return TensorType(tuple(1 if dim == size else dim for dim in tensor.shape), tensor.dtype)


def _agree(general: Graph, for_one: Graph) -> bool:
    """Whether a branch for a size of 1 is only a shortcut: three such calls in a row give the same either way."""
    random = torch.Generator().manual_seed(0)
    small = {size: values[:3][-1] for size, values in for_one.sizes.items()}

    def example(node: Node, position: int) -> Tensor:
        shape = dims.evaluate_shape(node.shape, small)
        if node.dtype.is_floating_point:
            return torch.randn(shape, generator=random).to(node.dtype)
        return torch.full(shape, position, dtype=node.dtype)

    calls = []
    for position in range(3):
        calls.append([example(node, position) for node in for_one.inputs])
    pairs = zip(leaves(sweep(general, [calls])), leaves(sweep(for_one, [calls])), strict=True)
    return all(_is_close(found.float(), expected.float()) for found, expected in pairs)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= _SAME * expected.square().mean().sqrt())


# For the function that is being traced.


def symbolic(size: Size) -> Any:
    """One of the trace's sizes, as PyTorch computes with it."""
    return _recorder.get().sizes.ints[size]


def node_of(tensor: Tensor) -> Node:
    return _recorder.get().node(tensor)


def tensor_of(node: Node) -> Tensor:
    return _recorder.get().tensor(node)


def _nodes_of(results: Results) -> list[Node]:
    return [node_of(tensor) for tensor in leaves(results)]


def emit(op: Callable[..., Tensor], *args: Any, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Record a call of one of `etkit.graph.ops`."""
    recorder = _recorder.get()
    return recorder.tensor(recorder.builder.add(op, recorder.lift(args), recorder.lift(shape), dtype))


def emit_several(op: Callable[..., Sequence[Tensor]], *args: Any, like: Sequence[Tensor]) -> list[Tensor]:
    """As `emit`, for an operator whose results have the types of `like`."""
    recorder, types = _recorder.get(), [node.type for node in _nodes_of(like)]
    return [recorder.tensor(node) for node in recorder.builder.add_several(op, recorder.lift(args), types)]


def cond(predicate: Tensor, if_true: Callable[[], Results], if_false: Callable[[], Results]) -> list[Tensor]:
    """Record a branch on one bool: each call computes only the side that it takes. Both give the same types."""
    recorder, chooser = _recorder.get(), node_of(predicate)
    if chooser.dtype != torch.bool or set(chooser.shape) - {1}:
        raise UnsupportedError("a branch's predicate is not one bool")
    if chooser.fixed:
        return list(leaves(if_true() if fold(chooser) else if_false()))
    sides, types = [], []
    for holds, side in ((True, if_true), (False, if_false)):
        with recorder.branch(Condition(chooser, holds)):
            sides.append(_nodes_of(side()))
            recorder.builder.require_in_reach(sides[-1])
        types.append([node.type for node in sides[-1]])
    if types[0] != types[1]:
        raise UnsupportedError("the two sides of a branch give different shapes or types")
    return [recorder.tensor(node) for node in recorder.builder.add_several(ops.cond, (chooser, *sides), types[0])]


def mixture(
    rows: Tensor, choices: Tensor, weights: Tensor, count: int, expert: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Record `count` experts, each in a branch, on those of `rows` that chose it. `choices` and `weights` are [S, k].

    The trace has to have the size ROUTED.
    """
    recorder, results = _recorder.get(), []
    choices, weights = choices.long(), weights.to(rows.dtype)
    shape = symbolic(ROUTED), rows.shape[1]
    for number in range(count):
        is_chosen = emit(ops.is_chosen, choices, number, shape=(1,), dtype=torch.bool)
        with recorder.branch(Condition(node_of(is_chosen), True)):
            results.append(expert(number, emit(ops.take, rows, choices, number, shape=shape, dtype=rows.dtype)))
    return emit(ops.mix, choices, weights, results, shape=(rows.shape[0], results[0].shape[1]), dtype=rows.dtype)
