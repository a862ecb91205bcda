"""The pt2 backend: graphs become ExportedPrograms of plain ATen operators."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etkit.errors import UnsupportedError
from etkit.graph import dims, ops
from etkit.graph.evaluate import Call, fold
from etkit.graph.ir import WEIGHT, Graph, Node


def buffer_of(node: Node) -> Tensor:
    """A fixed node as a program holds it."""
    return fold(node).clone(memory_format=torch.contiguous_format)


class _Replay(torch.nn.Module):
    """A graph as a module. Its states are buffers; or, if `stateless`, further inputs and outputs."""

    def __init__(self, graph: Graph, stateless: bool) -> None:
        super().__init__()
        self._graph, self._stateless = graph, stateless
        self._names: dict[Any, str] = {}
        for source in dict.fromkeys(source for node in graph.nodes for source in node.inputs() if source.fixed):
            name = source.args[0].key.replace(".", "_") if source.op == WEIGHT else f"constant_{len(self._names)}"
            self._names[source] = name
            self.register_buffer(name, buffer_of(source))
        for state in [] if stateless else graph.states:
            self.register_buffer(state.name, torch.zeros(state.shape, dtype=state.dtype))

    def compute(self, inputs: tuple[Tensor, ...], given: tuple[Tensor, ...]) -> Any:
        states = self._graph.states
        before = given if self._stateless else [self.get_buffer(state.name) for state in states]
        call = Call(self._graph, inputs, dict(zip(states, before, strict=True)))
        for node in self._graph.nodes:
            call.compute(node, lambda source: getattr(self, self._names[source]))
        result, after = call.values[self._graph.output], [call.states[state] for state in states]
        if self._stateless and states:
            return result, *after
        for buffer, value in zip(before, after, strict=True):
            buffer.copy_(value)
        return result


class _Decoder(_Replay):
    def forward(self, inputs: Tensor, cache_position: Tensor, *states: Tensor) -> Any:
        return self.compute((inputs, cache_position), states)


class _Encoder(_Replay):
    def forward(self, inputs: Tensor) -> Any:
        return self.compute((inputs,), ())


def write(folder: Path, graphs: Mapping[str, Graph], files: Mapping[str, str], stateless: bool) -> None:
    for name, graph in graphs.items():
        if any(node.op is ops.delta_rule for node in graph.nodes):
            raise UnsupportedError(
                "The pt2 backend can't export the gated delta rule: plain ATen has no loop over tokens.",
                "Use --backend xnnpack.",
            )
        module = (_Decoder if graph.states else _Encoder)(graph, stateless)
        length = torch.export.Dim.DYNAMIC(max=graph.max_length)
        example = {dims.LENGTH: graph.max_length}
        inputs = [
            torch.zeros([dims.evaluate(dim, example) for dim in node.shape], dtype=node.dtype) for node in graph.inputs
        ]
        shapes: list[Any] = [
            {axis: length for axis, dim in enumerate(node.shape) if dims.is_dynamic(dim)} for node in graph.inputs
        ]
        if stateless and graph.states:
            inputs += [torch.zeros(state.shape, dtype=state.dtype) for state in graph.states]
            shapes.append((None,) * len(graph.states))
        with torch.no_grad():
            program = torch.export.export(module, tuple(inputs), dynamic_shapes=tuple(shapes), strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names this machine's paths
        with (folder / files[name]).open("wb") as file:
            torch.export.save(program, file)
