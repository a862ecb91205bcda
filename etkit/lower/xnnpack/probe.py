"""Look inside a written method while the runtime computes it.

A probe is the method's own steps over the file's own data, with further outputs: what goes into each quantized
product, what comes out of it, and what goes into each float16 cache. It runs a few layers at a time.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from etkit.graph import dims
from etkit.graph.ir import Node
from etkit.lower.xnnpack.excerpts import excerpts
from etkit.lower.xnnpack.lowering import Lowering
from etkit.lower.xnnpack.method import Value
from etkit.lower.xnnpack.plan import execution_plan
from etkit.pte.file import Layout, Variant
from etkit.pte.native import load_program
from etkit.quiet import muted

_MOST_BYTES = 1 << 28  # that a probe hands out at a time

Calls = Sequence[Sequence[Tensor]]


@dataclass
class Written:
    """A .pte, and how each of its methods was made."""

    layout: Layout
    methods: dict[str, Lowering]


class Probe:
    """What a method computes for `calls`, at the nodes that round. Each can be asked for once."""

    def __init__(self, path: Path, name: str, lowering: Lowering, calls: Calls) -> None:
        self._path, self._lowering = path, lowering
        method = lowering.method
        axis = method.inputs[0].shape.index(dims.LENGTH) if dims.LENGTH in method.inputs[0].shape else 0
        lengths = [method.bounds[dims.LENGTH], *(inputs[0].shape[axis] for inputs in calls)]

        def cost(value: Value) -> float:
            sizes = (math.prod(dims.evaluate(dim, {dims.LENGTH: n}) for dim in value.shape) for n in lengths)
            return sum(sizes) * value.dtype.itemsize / _MOST_BYTES

        wanted = [*(value for values in lowering.rounded.values() for value in values), lowering.output]
        parts = excerpts(method, dict.fromkeys(wanted), cost) if lowering.rounded else []
        self.parts = {f"{name}_{index}": part for index, part in enumerate(parts)}
        self._uses = collections.Counter([*wanted, *(value for part in parts for value in part.method.inputs)])
        self._contents = {value: [inputs[index] for inputs in calls] for index, value in enumerate(method.inputs)}
        self._waiting: Iterator[str] = iter(self.parts)

    def seen(self, node: Node) -> list[list[Tensor]]:
        """For each of the node's values in `Lowering.rounded`, its contents in each call."""
        return [self._take(value) for value in self._lowering.rounded[node]]

    def outputs(self) -> list[Tensor]:
        """The method's own result in each call."""
        return self._take(self._lowering.output)

    def _take(self, value: Value) -> list[Tensor]:
        while value not in self._contents:
            self._run(next(self._waiting))
        self._uses[value] -= 1
        return self._contents[value] if self._uses[value] else self._contents.pop(value)

    def _run(self, name: str) -> None:
        program, part = load_program(self._path), self.parts[name]
        with muted(2):
            method = program.load_method(name)
        calls = zip(*map(self._take, part.method.inputs), strict=True)
        results = [method.call([tensor.contiguous() for tensor in inputs]) for inputs in calls]
        self._contents |= dict(zip(part.results, map(list, zip(*results, strict=True)), strict=True))


def write_probes(written: Written, calls: Mapping[str, Calls], path: Path) -> dict[str, Probe]:
    """A probe for each method that `calls` has calls of."""
    probes = {name: Probe(path, name, written.methods[name], calls[name]) for name in written.methods if name in calls}
    variant = Variant(written.layout)
    parts = [item for probe in probes.values() for item in probe.parts.items()]
    if parts:
        variant.write(path, [execution_plan(name, part.method, part.results, variant.delegate) for name, part in parts])
    return probes
