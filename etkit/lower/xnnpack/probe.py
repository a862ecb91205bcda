"""Look inside a written method while the runtime computes it.

A probe is the method's own steps over the file's own data, with further outputs: what goes into each quantized
product, what comes out of it, and what goes into each float16 cache.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from etkit.graph import dims
from etkit.graph.ir import Node
from etkit.lower.xnnpack.lowering import Lowering
from etkit.lower.xnnpack.method import Value
from etkit.lower.xnnpack.plan import execution_plan
from etkit.pte.file import Layout, Variant
from etkit.pte.native import load_program
from etkit.quiet import muted

_MOST_BYTES = 1 << 29  # that one probe hands out; a large model takes several, each for some of its layers

Calls = Sequence[Sequence[Tensor]]


@dataclass
class Written:
    """A .pte, and how each of its methods was made."""

    layout: Layout
    methods: dict[str, Lowering]


class Probe:
    """What a method computes for `calls`, at the nodes that round. Ask for them in the graph's order."""

    def __init__(self, path: Path, name: str, lowering: Lowering, calls: Calls) -> None:
        self._path, self._calls, self._lowering = path, calls, lowering
        self.parts = {f"{name}_{index}": nodes for index, nodes in enumerate(_divided(lowering, calls))}
        self.outputs: list[list[Tensor]] = []  # the method's own, from each part that has run
        self._seen: dict[Node, list[list[Tensor]]] = {}

    def taps(self, part: str) -> list[Value]:
        return list(dict.fromkeys(value for node in self.parts[part] for value in self._lowering.rounded[node]))

    def seen(self, node: Node) -> list[list[Tensor]]:
        """For each of the node's values in `Lowering.rounded`, its contents in each call."""
        if node not in self._seen:
            self._seen.clear()
            self._run(next(part for part, nodes in self.parts.items() if node in nodes))
        return self._seen[node]

    def _run(self, part: str) -> None:
        program = load_program(self._path)
        with muted(2):
            method = program.load_method(part)
        results = [method.call([tensor.contiguous() for tensor in inputs]) for inputs in self._calls]
        output, *tapped = (list(values) for values in zip(*results, strict=True))
        contents = dict(zip(self.taps(part), tapped, strict=True))
        self._seen = {node: [contents[value] for value in self._lowering.rounded[node]] for node in self.parts[part]}
        self.outputs.append(output)


def write_probes(written: Written, calls: Mapping[str, Calls], path: Path) -> dict[str, Probe]:
    """A probe for each method that `calls` has calls of."""
    probes, plans, variant = {}, [], Variant(written.layout)
    for name, lowering in written.methods.items():
        if name in calls:
            probe = probes[name] = Probe(path, name, lowering, calls[name])
            for part in probe.parts:
                outputs = [lowering.output, *probe.taps(part)]
                plans.append(execution_plan(part, lowering.method, outputs, variant.delegate))
    if plans:
        variant.write(path, plans)
    return probes


def _divided(lowering: Lowering, calls: Calls) -> list[list[Node]]:
    first = lowering.method.inputs[0].shape
    axis = first.index(dims.LENGTH) if dims.LENGTH in first else 0
    lengths = [lowering.method.bounds[dims.LENGTH], *(inputs[0].shape[axis] for inputs in calls)]
    parts: list[list[Node]] = []
    counted: set[Value] = set()
    room = 0
    for node, values in lowering.rounded.items():
        size = sum(_bytes(value, length) for value in values if value not in counted for length in lengths)
        if not parts or size > room:
            parts.append([])
            room = _MOST_BYTES
        parts[-1].append(node)
        room -= size
        counted.update(values)
    return parts


def _bytes(value: Value, length: int) -> int:
    return math.prod(dims.evaluate(dim, {dims.LENGTH: length}) for dim in value.shape) * torch.float32.itemsize
