"""Which scheme each matrix gets, and its quantized form when the backend asks for it."""

import fnmatch
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from etkit.checkpoint.weights import LazyWeight
from etkit.errors import UnsupportedError, UsageError
from etkit.graph.evaluate import fold, unread
from etkit.graph.ir import WEIGHT, Graph, Node
from etkit.quantize.schemes import FLOAT, INT8, Quantized, Scheme, round_to_nearest
from etkit.quantize.vocabulary import is_frequent_part
from etkit.recipe import Recipe, Rule

aten: Any = torch.ops.aten

_BLOCK_ELEMENTS = 1 << 24  # a table is quantized in blocks of rows, as it may be too large to hold in float32
_NARROWEST = 32  # smaller matrices are gates and outlier channels: few bytes, and sensitive


def matrix_of(node: Node) -> Node | None:
    """The matrix of a linear layer or an embedding, if it is one of the checkpoint's."""
    matrix = (
        node.args[1] if node.op == aten.linear.default else node.args[0] if node.op == aten.embedding.default else None
    )
    return matrix if matrix is not None and matrix.fixed and len(matrix.weights()) == 1 else None


def matrix_key(node: Node) -> str:
    """Names a matrix across graphs. Tied layers have the same key."""
    matrix = matrix_of(node)
    assert matrix is not None
    return _describe(matrix)


def _describe(arg: Any) -> str:
    if not isinstance(arg, Node):
        return str(arg)
    return arg.args[0].key if arg.op == WEIGHT else f"{arg.op}({', '.join(map(_describe, arg.args))})"


def matrix_size(node: Node) -> int:
    matrix = matrix_of(node)
    return math.prod(matrix.shape) if matrix else 0


class Plan:
    """The schemes of one export. Calibrated matrices wait in `scratch` until they are written."""

    def __init__(self, recipe: Recipe, decoders: Iterable[Graph], encoders: Iterable[Graph], scratch: Path) -> None:
        self.cache_dtype = torch.float32 if recipe.quantize == "none" else torch.float16
        self.schemes: dict[str, Scheme] = {}
        self.shapes: dict[str, tuple[int, int]] = {}
        self.refitted: dict[str, str] = {}  # by module: why it didn't get the scheme that was asked for
        self._scratch = scratch
        self._calibrated: dict[str, Path] = {}
        sites = [
            (node, in_encoder)
            for graphs, in_encoder in ((decoders, False), (encoders, True))
            for graph in graphs
            for node in graph.nodes
            if matrix_of(node)
        ]
        _check_rules(recipe.rules, [node.module for node, _ in sites])
        tables = {matrix_key(node) for node, _ in sites if node.op == aten.embedding.default}
        # Linear layers come first: a tied table follows its head.
        for node, in_encoder in sorted(sites, key=lambda site: site[0].op != aten.linear.default):
            if (key := matrix_key(node)) not in self.schemes:
                self._assign(node, _wanted(recipe, node, in_encoder, is_table=key in tables))

    def _assign(self, node: Node, wanted: Scheme) -> None:
        key, matrix = matrix_key(node), matrix_of(node)
        assert matrix is not None
        self.schemes[key], self.shapes[key] = wanted.fitted(matrix.shape[1]), (matrix.shape[0], matrix.shape[1])
        if self.schemes[key] != wanted:
            self.refitted[node.module] = f"{self.schemes[key]}, as its width of {matrix.shape[1]} doesn't fit {wanted}"

    def scheme(self, node: Node) -> Scheme:
        return self.schemes[matrix_key(node)] if matrix_of(node) else FLOAT

    def bytes_by_scheme(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for key, scheme in self.schemes.items():
            totals[str(scheme)] = totals.get(str(scheme), 0) + scheme.size(*self.shapes[key])
        return totals

    def is_calibrated(self, node: Node) -> bool:
        return matrix_key(node) in self._calibrated

    def put(self, node: Node, quantized: Quantized) -> None:
        path = self._calibrated.setdefault(matrix_key(node), self._scratch / f"{len(self._calibrated)}.safetensors")
        path.write_bytes(save({"data": quantized.data, "scales": quantized.scales}))

    def matrix(self, node: Node) -> Tensor | Quantized:
        """The weights of a linear layer or an embedding, as the file is to hold them."""
        if self.scheme(node) == FLOAT:
            return fold(node.args[node.op == aten.linear.default])
        if path := self._calibrated.get(matrix_key(node)):
            return Quantized(self.scheme(node), **load_file(path))
        return self.quantized(node, round_to_nearest)

    def quantized(self, node: Node, rounding: Callable[[Tensor, Scheme], Quantized]) -> Quantized:
        matrix, scheme = node.args[node.op == aten.linear.default], self.scheme(node)
        rows, width = matrix.shape
        source = unread(matrix)
        step, result = max(1, _BLOCK_ELEMENTS // width), None
        for block in (slice(start, start + step) for start in range(0, rows, step)):
            part = rounding(source.read(block) if isinstance(source, LazyWeight) else source[block], scheme)
            if not part.scales.isfinite().all():
                raise UnsupportedError(f"The weights of {node.module} are not finite.", "The checkpoint is damaged.")
            result = result or Quantized(scheme, *(x.new_empty(rows, x.shape[1]) for x in (part.data, part.scales)))
            result.data[block], result.scales[block] = part.data, part.scales
        assert result is not None
        return result


def _check_rules(rules: Sequence[Rule], modules: Sequence[str]) -> None:
    for rule in rules:
        if not fnmatch.filter(modules, rule.match):
            examples = ", ".join(dict.fromkeys([*modules[:3], modules[-1]]))
            raise UsageError(
                f"The rule for '{rule.match}' matches no layer.", f"This model's layers are named like {examples}."
            )


def _wanted(recipe: Recipe, node: Node, in_encoder: bool, is_table: bool) -> Scheme:
    if recipe.quantize == "none":
        return FLOAT
    for rule in recipe.rules:
        if fnmatch.fnmatch(node.module, rule.match):
            return {"none": FLOAT, "int8": INT8, "int4": Scheme(4, rule.group or None)}[rule.quantize]
    matrix = matrix_of(node)
    assert matrix is not None
    is_convolution = math.prod(matrix.weights()[0].shape[2:]) > 1  # these read raw pixels or audio
    if is_convolution or min(matrix.shape) < _NARROWEST:
        return FLOAT
    is_small_table = is_table and matrix.op == WEIGHT  # not divided: all its rows are frequent
    return (
        INT8 if recipe.quantize == "int8" or in_encoder or is_small_table or is_frequent_part(matrix) else Scheme(4, 32)
    )
