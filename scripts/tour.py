"""Print the example of docs/architecture.md: a small module's graph, and the steps of its .pte.

python scripts/tour.py
"""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from etkit.backends.xnnpack.method import Delegate, Jump, Step
from etkit.backends.xnnpack.program import write_file
from etkit.checkpoint.weights import attach, readers_of
from etkit.graph import dims
from etkit.graph.ir import Graph, TensorType
from etkit.graph.printing import printed
from etkit.graph.trace import cond, trace
from etkit.quantize.plan import Plan
from etkit.spec.recipe import Recipe


class Example(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.proj = torch.nn.Linear(32, 64, bias=False)

    def forward(self, picture: Tensor, is_sharp: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.proj(picture.flatten(0, 1))
        [rows] = cond(is_sharp, lambda: rows.softmax(-1), lambda: rows.tanh())
        return rows.topk(2)


def example_graph() -> Graph:
    model, height, width = Example(), dims.size("height"), dims.size("width")
    attach(model, readers_of(model), torch.float32)  # its weights become lazy, as a checkpoint's are
    types = [TensorType((height, width, 32), torch.float32), TensorType((1,), torch.bool)]
    return trace(model, types, {height: range(1, 9), width: range(1, 17)}, model)


def printed_steps(graph: Graph, folder: Path) -> str:
    plan = Plan(Recipe(quantize="int8"), [], [graph], folder)
    steps = write_file(folder / "example.pte", {"forward": graph}, plan).methods["forward"].method.steps
    return "\n".join(f"{number:2} {_described(step)}" for number, step in enumerate(steps))


def _described(step: Step) -> str:
    if isinstance(step, Jump):
        return f"unless so, go to {step.target}"
    if isinstance(step, Delegate):
        return f"XNNPACK: {', '.join(node.kind for node in step.nodes)}"
    return step.name


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(printed(example_graph()), printed_steps(example_graph(), Path(scratch)), sep="\n\n")
