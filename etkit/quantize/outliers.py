"""Keep a layer's few huge input channels out of its int8 activations.

Activations share one range for each token. Where a few channels are hundreds of times larger than the rest, as before
GPT-2's head, the rest round to nothing. Those channels then go through a narrow float layer beside the quantized one.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from etkit.graph.build import Builder, rewrite
from etkit.graph.ir import CONSTANT, Graph, Node

aten: Any = torch.ops.aten

CHANNELS = 8
_WORST_RANGE = 128  # in standard deviations of the other channels: past it, rounding costs them a seventh of theirs


def find_outliers(model: Any, input_ids: Tensor) -> dict[str, Tensor]:
    """The outlier channels of the modules that have any, by one pass of the original model."""
    found = {}

    def watch(name: str, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        rows = args[0].flatten(0, -2) if args and args[0].is_floating_point() and args[0].dim() > 1 else None
        if rows is not None and rows.shape[1] > 4 * CHANNELS:
            channels = rows.abs().mean(0).topk(CHANNELS).indices.sort().values
            others = rows.index_fill(1, channels, 0).std(1)
            if ((rows.amax(1) - rows.amin(1)) / others).median() > _WORST_RANGE:
                found[name] = channels

    with contextlib.ExitStack() as hooks, torch.inference_mode():
        for name, module in model.named_modules():
            if isinstance(weight := getattr(module, "weight", None), Tensor) and weight.dim() == 2:
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(watch, name)))
        model(input_ids=input_ids, use_cache=False)
    return found


def is_outlier_part(matrix: Node) -> bool:
    """These columns stay float, whatever a rule says of their layer."""
    return matrix.op == aten.index_select.default and matrix.args[1] == 1 and matrix.shape[1] == CHANNELS


def isolate_outliers(graph: Graph, outliers: Mapping[str, Tensor]) -> None:
    @functools.cache
    def constants(channels: tuple[int, ...], width: int) -> list[Node]:
        chosen = torch.nn.functional.one_hot(torch.tensor(channels), width).float()
        tensors = torch.tensor(channels), chosen, 1 - chosen.sum(0)
        return [Node(CONSTANT, (tensor,), tuple(tensor.shape), tensor.dtype, fixed=True) for tensor in tensors]

    def isolated(build: Builder, node: Node) -> Node | None:
        if node.op != aten.linear.default or node.module not in outliers:
            return None
        x, weight, *bias = node.args
        channels, chosen, others = constants(tuple(outliers[node.module].tolist()), x.shape[-1])
        rest = build.add(aten.mul.Tensor, (x, others), x.shape, x.dtype)
        few = build.add(aten.linear.default, (x, chosen), (*x.shape[:-1], CHANNELS), x.dtype)
        columns = build.add(aten.index_select.default, (weight, 1, channels), (weight.shape[0], CHANNELS), weight.dtype)
        parts = [
            build.add(aten.linear.default, args, node.shape, node.dtype)
            for args in ((rest, weight, *bias), (few, columns))
        ]
        return build.add(aten.add.Tensor, parts, node.shape, node.dtype)

    rewrite(graph, isolated)
