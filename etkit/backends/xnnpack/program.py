"""Write graphs as the methods of one .pte: directly, in one pass and a weight at a time.

Each graph node becomes XNNPACK nodes (`operators`, `attention`) or a call of a stock kernel (`kernels`).
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from etkit.backends.xnnpack.drafting import with_drafts
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.operators import lower_node
from etkit.backends.xnnpack.plan import Constants, constant_plan, execution_plan
from etkit.graph.dims import KEPT
from etkit.graph.ir import Graph
from etkit.progress import Advance
from etkit.pte.file import Layout, Writer
from etkit.quantize.matrices import matrix_size
from etkit.quantize.plan import Plan


@dataclass
class PteFile:
    """A written .pte, and how each of its methods was made."""

    layout: Layout
    methods: dict[str, Lowering]


def write_file(
    path: Path,
    graphs: Mapping[str, Graph],
    quantization: Plan,
    constants: Mapping[str, Constants] | None = None,
    advance: Advance = lambda weights: None,
) -> PteFile:
    """Each of `constants` becomes a method that only returns its values."""
    with Writer(path) as writer, torch.inference_mode():
        plans, methods = [], {}
        for name, graph in graphs.items():
            lowering = methods[name] = Lowering(graph, writer, quantization)
            for when, nodes in itertools.groupby(graph.nodes, lambda node: node.when):
                with lowering.only_when(when):
                    for node in nodes:
                        lower_node(lowering, node)
                        advance(matrix_size(node))
            method, results = with_drafts(lowering) if KEPT in graph.sizes else (lowering.method, lowering.outputs)
            plans.append(execution_plan(name, method, results, writer.delegate))
        plans += [constant_plan(name, results) for name, results in (constants or {}).items()]
        return PteFile(writer.finish(plans), methods)
