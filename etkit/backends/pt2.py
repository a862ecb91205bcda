"""The pt2 backend: graphs become ExportedPrograms of plain ATen operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etkit.backends.base import Backend, FileNames, Sequences, Written
from etkit.capture.methods import Methods
from etkit.errors import Fault, UnsupportedError
from etkit.graph import dims, ops
from etkit.graph.evaluate import Call, fold, run
from etkit.graph.ir import WEIGHT, Condition, Graph, Node, State
from etkit.progress import stage
from etkit.quantize.plan import Plan
from etkit.spec.fidelity import FLOAT_TOLERANCE
from etkit.spec.manifest import Manifest


class Pt2(Backend):
    suffix = "pt2"
    is_for_apps = False

    def disk_per_weight(self) -> int:
        return getattr(torch, self.recipe.dtype).itemsize

    def file_names(self, methods: Methods) -> FileNames:
        apart = [name for name in methods.graphs if name != methods.main_name]
        return FileNames(self._method_files(methods, apart), {})

    def bytes_by_scheme(self, plan: Plan) -> dict[str, int]:
        return {}

    def write(self, folder: Path, methods: Methods, plan: Plan, manifest: Manifest, tokenizer: Any) -> Written:
        with stage("Writing"):
            for name, graph in methods.graphs.items():
                program = exported_program(graph, self.recipe.stateless)
                with (folder / manifest.methods[name]).open("wb") as file:
                    torch.export.save(program, file)
        return _Programs(methods.graphs)


@dataclass
class _Programs(Written):
    graphs: Mapping[str, Graph]

    @torch.inference_mode()
    def audit(self, exchanges: Mapping[str, Sequences], scratch: Path) -> float:
        """A program in half precision calls the same kernels as its graph does, so it rounds alike."""
        largest = 0.0
        for name, sequences in exchanges.items():
            for sequence in sequences:
                states: dict[State, Tensor] = {}
                for call in sequence:
                    expected = run(self.graphs[name], *call.inputs, states=states, fixed=_buffer_of)
                    for found, wanted in zip(call.results, expected, strict=True):
                        largest = max(largest, _required_close(name, found, wanted.float()))
        return largest


def _required_close(name: str, found: Tensor, expected: Tensor) -> float:
    error = float((found - expected).abs().max() / expected.std())
    if not error <= FLOAT_TOLERANCE:
        raise Fault(f"the written program differs from its graph in {name} (error {error:.2g})")
    return error


def exported_program(graph: Graph, stateless: bool) -> torch.export.ExportedProgram:
    if any(node.op in (ops.delta_rule, ops.scan) for node in graph.nodes):
        raise UnsupportedError(
            "The pt2 backend can't export this model's recurrence: plain ATen has no loop over tokens.",
            "Use --backend xnnpack.",
        )
    bounds = graph.bounds

    def dynamic_axes(node: Node) -> dict[int, Any]:
        return {axis: torch.export.Dim.DYNAMIC(max=bounds[dim]) for axis, dim in enumerate(node.shape) if dim in bounds}

    examples = [torch.zeros(dims.evaluate_shape(node.shape, bounds), dtype=node.dtype) for node in graph.inputs]
    states = [torch.zeros(state.shape, dtype=state.dtype) for state in graph.states] if stateless else []
    shapes = torch.export.ShapesCollection()
    for node, example in zip(graph.inputs, examples, strict=True):
        shapes[example] = dynamic_axes(node)
    decoder = _Decoder if len(graph.inputs) == 2 else _CrossDecoder
    module = (decoder if graph.states else _Function)(graph, stateless)
    with torch.no_grad():
        program = torch.export.export(module, (*examples, *states), dynamic_shapes=shapes, strict=False)
    for part in program.graph_module.modules():
        for step in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            step.meta.pop("stack_trace", None)  # it names this machine's paths
    return program


def _buffer_of(node: Node) -> Tensor:
    """A fixed node as a program holds it."""
    return fold(node).clone(memory_format=torch.contiguous_format)


class _Replay(torch.nn.Module):
    """A graph as a module. Its states are buffers; or, if `stateless`, further inputs and outputs."""

    def __init__(self, graph: Graph, stateless: bool) -> None:
        super().__init__()
        self._graph, self._stateless = graph, stateless
        self._names: dict[Node, str] = {}
        used = [*(source for node in graph.nodes for source in node.inputs()), *graph.outputs]
        for source in dict.fromkeys(node for node in used if node.fixed):
            name = source.args[0].key.replace(".", "_") if source.op == WEIGHT else f"constant_{len(self._names)}"
            self._names[source] = name
            self.register_buffer(name, _buffer_of(source))
        for state in [] if stateless else graph.states:
            self.register_buffer(state.name, torch.zeros(state.shape, dtype=state.dtype))

    def compute(self, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
        states = self._graph.states
        before = given if self._stateless else [self.get_buffer(state.name) for state in states]
        call = Call(self._graph, inputs, dict(zip(states, before, strict=True)))
        call.values |= {node: getattr(self, name) for node, name in self._names.items()}
        _compute(self._graph, call, _always_computed(self._graph))
        results, after = [call.values[node] for node in self._graph.outputs], [call.states[state] for state in states]
        if self._stateless:
            results += after
        else:
            for buffer, value in zip(before, after, strict=True):
                buffer.copy_(value)
        return results[0] if len(results) == 1 else tuple(results)


class _Decoder(_Replay):
    def forward(self, inputs: Tensor, cache_position: Tensor, *states: Tensor) -> Any:
        return self.compute((inputs, cache_position), states)


class _CrossDecoder(_Replay):
    def forward(self, inputs: Tensor, cache_position: Tensor, encoded: Tensor, *states: Tensor) -> Any:
        return self.compute((inputs, cache_position, encoded), states)


class _Function(_Replay):
    def forward(self, inputs: Tensor, *others: Tensor) -> Any:
        return self.compute((inputs, *others), ())


def _always_computed(graph: Graph) -> list[Node]:
    """Experts too: one that no token chose is given no rows."""
    return [node for node in graph.nodes if all(part.predicate.op is ops.is_chosen for part in node.when)]


def _compute(graph: Graph, call: Call, nodes: Sequence[Node]) -> None:
    """`call` has the values of the fixed nodes too."""
    for node in nodes:
        if node.op is ops.cond:
            call.values[node] = _branched(graph, call, node, *node.args)
        elif node.op is ops.hold:
            state, new, is_new = node.args
            call.values[node] = call.states[state]  # where the branch isn't taken
            [call.values[node]] = _branched(graph, call, node, is_new, [new], [node])
            call.states[state] = call.values[node]
        else:
            call.compute(node, call.values.__getitem__)


def _branched(
    graph: Graph, call: Call, cond: Node, predicate: Node, if_true: Sequence[Node], if_false: Sequence[Node]
) -> Sequence[Tensor]:
    """PyTorch's conditional takes each side as a function, and all that they read from outside as operands."""
    inside = _inside(graph, cond)
    read = [*graph.inputs, *if_true, *if_false, *(source for node in inside for source in node.inputs())]
    operands = list(dict.fromkeys(node for node in read if node not in inside))

    def side(holds: bool, results: Sequence[Node]) -> Callable[..., tuple[Tensor, ...]]:
        def compute(*tensors: Tensor) -> tuple[Tensor, ...]:
            inner = Call(graph, tensors[: len(graph.inputs)], {})
            inner.values |= dict(zip(operands, tensors, strict=True))
            _compute(graph, inner, [node for node in inside if node.when == (*cond.when, Condition(predicate, holds))])
            return tuple(inner.values[node].clone(memory_format=torch.contiguous_format) for node in results)

        return compute

    tensors = tuple(call.values[node] for node in operands)
    return torch.ops.higher_order.cond(call.values[predicate], side(True, if_true), side(False, if_false), tensors)


def _inside(graph: Graph, cond: Node) -> list[Node]:
    """The nodes on both sides of `cond`, in order."""
    wanted, found = set(cond.inputs()), []
    for node in reversed(graph.nodes):
        if node in wanted and len(node.when) > len(cond.when):
            wanted.update(node.inputs())
            found.append(node)
    return found[::-1]
