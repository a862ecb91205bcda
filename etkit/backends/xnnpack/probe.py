"""Look inside a written method while the runtime computes it.

A probe is the method's own steps over the file's own data, with further outputs: what goes into each quantized
product, what comes out of it, and what goes into each float16 cache. It runs a few layers at a time.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from etkit.backends.base import Sequences
from etkit.backends.xnnpack.excerpts import excerpts
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Value
from etkit.backends.xnnpack.plan import execution_plan
from etkit.backends.xnnpack.program import PteFile
from etkit.graph import dims
from etkit.graph.ir import Node
from etkit.pte.file import Variant
from etkit.pte.native import load_method, load_program

_MOST_BYTES = 1 << 28  # that a probe hands out at a time


class Probe:
    """What a method computes for `calls`, at the nodes that round. Each can be asked for once."""

    def __init__(self, path: Path, name: str, lowering: Lowering, calls: Sequence[Sequence[Tensor]]) -> None:
        self._path, self._lowering = path, lowering
        method, graph = lowering.method, lowering.graph
        all_sizes = [graph.bounds, *(graph.sizes_of(call) | {dims.ROUTED: 1} for call in calls)]

        def cost(value: Value) -> float:
            return sum(dims.elements(value.shape, sizes) for sizes in all_sizes) * value.dtype.itemsize / _MOST_BYTES

        wanted = [*(value for values in lowering.rounded.values() for value in values), *lowering.outputs]
        parts = excerpts(method, dict.fromkeys(wanted), cost) if lowering.rounded else []
        self.parts = {f"{name}_{index}": part for index, part in enumerate(parts)}
        self._uses = collections.Counter([*wanted, *(value for part in parts for value in part.method.inputs)])
        self._contents = _by_value(method.inputs, calls)
        self._waiting: Iterator[str] = iter(self.parts)

    def seen(self, node: Node) -> list[list[Tensor]]:
        """For each of the node's values in `Lowering.rounded`, its contents in each call."""
        return [self._take(value) for value in self._lowering.rounded[node]]

    def outputs(self) -> list[list[Tensor]]:
        """For each of the method's own results, its contents in each call."""
        return [self._take(value) for value in self._lowering.outputs]

    def _take(self, value: Value) -> list[Tensor]:
        while value not in self._contents:
            self._run(next(self._waiting))
        self._uses[value] -= 1
        return self._contents[value] if self._uses[value] else self._contents.pop(value)

    def _run(self, name: str) -> None:
        method, part = load_method(load_program(self._path), name), self.parts[name]
        calls = zip(*map(self._take, part.method.inputs), strict=True)
        results = [method.call(list(map(Tensor.contiguous, inputs))) for inputs in calls]
        self._contents |= _by_value(part.results, results)


def _by_value(values: Sequence[Value], calls: Sequence[Sequence[Tensor]]) -> dict[Value, list[Tensor]]:
    """From each call's tensors to each value's contents."""
    return dict(zip(values, map(list, zip(*calls, strict=True)), strict=True))


def write_probes(file: PteFile, exchanges: Mapping[str, Sequences], path: Path) -> dict[str, Probe]:
    """A probe for each method of `file` that was called."""
    probes = {}
    for name in filter(exchanges.__contains__, file.methods):
        calls = [call.inputs for sequence in exchanges[name] for call in sequence]
        probes[name] = Probe(path, name, file.methods[name], calls)
    variant = Variant(file.layout)
    parts = [item for probe in probes.values() for item in probe.parts.items()]
    if parts:
        variant.write(path, [execution_plan(name, part.method, part.results, variant.delegate) for name, part in parts])
    return probes
