"""The XNNPACK backend: graphs become a .pte for the stock runtime.

The file is written directly, in one pass and a weight at a time: each graph node becomes XNNPACK nodes
(`operators`, `attention`) or a call of a stock kernel (`kernels`).
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from etkit.graph.ir import Graph
from etkit.lower.xnnpack.lowering import Lowering
from etkit.lower.xnnpack.operators import lower_node
from etkit.lower.xnnpack.plan import constant_plan, execution_plan
from etkit.lower.xnnpack.probe import Written
from etkit.progress import Advance
from etkit.pte.file import Writer
from etkit.quantize.matrices import matrix_size
from etkit.quantize.plan import Plan


def write(
    path: Path,
    graphs: Mapping[str, Graph],
    constants: Mapping[str, Sequence[int | bool | str]],
    quantization: Plan,
    advance: Advance,
) -> Written:
    """Write `graphs` as the methods of one file, with a constant method for each of `constants`."""
    with Writer(path) as writer, torch.inference_mode():
        plans, methods = [], {}
        for name, graph in graphs.items():
            lowering = methods[name] = Lowering(graph, writer, quantization)
            for node in graph.nodes:
                lower_node(lowering, node)
                advance(matrix_size(node))
            plans.append(execution_plan(name, lowering.method, [lowering.output], writer.delegate))
        plans += [constant_plan(name, results) for name, results in constants.items()]
        return Written(writer.finish(plans), methods)
