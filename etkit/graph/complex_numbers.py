"""Complex arithmetic, in which some models write their rotary embedding, as arithmetic on its real parts."""

from typing import Any

import torch

from etkit.errors import UnsupportedError
from etkit.graph.build import Builder, rewrite
from etkit.graph.ir import Graph, Node

aten: Any = torch.ops.aten
_MOVES = (aten.reshape.default, aten.permute.default, aten.slice.Tensor)


def make_real(graph: Graph) -> None:
    """Rewrite `graph` in place."""
    if any(node.op == aten.view_as_real.default for node in graph.nodes):
        rewrite(graph, _paired)


def _paired(build: Builder, node: Node) -> Node | None:
    if node.op != aten.view_as_real.default:
        return None
    parts = [build.reshape(part, (*part.shape, 1)) for part in _parts(build, node.args[0])]
    return build.add(aten.cat.default, (parts, -1), node.shape, node.dtype)


def _parts(build: Builder, node: Node) -> list[Node]:
    """The real and the imaginary one."""

    def call(op: Any, *args: Any) -> Node:
        return build.add(op, args, node.shape, node.dtype.to_real())

    def times(left: Node, right: Any) -> Node:
        return call(aten.mul.Tensor, left, right)

    first, *others = node.args
    if node.op == aten.view_as_complex.default:
        return [build.reshape(build.slice(first, len(node.shape), index, 1), node.shape) for index in (0, 1)]
    if node.op == aten.polar.default:
        return [times(first, call(wave, *others)) for wave in (aten.cos.default, aten.sin.default)]
    if node.op in _MOVES or (node.op == aten.mul.Tensor and isinstance(others[0], int | float)):
        return [call(node.op, part, *others) for part in _parts(build, first)]
    if node.op == aten.mul.Tensor:
        (a, b), (c, d) = (_parts(build, factor) for factor in node.args)
        return [call(aten.sub.Tensor, times(a, c), times(b, d)), call(aten.add.Tensor, times(a, d), times(b, c))]
    raise UnsupportedError(f"it uses {node.op} on complex numbers")
