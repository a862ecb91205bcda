"""Which scheme each matrix gets, and its quantized form when the backend asks for it."""

import fnmatch
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from etkit.errors import DIVERGED, EtkitError, UsageError
from etkit.graph.evaluate import fold, row_blocks, row_slices
from etkit.graph.ir import WEIGHT, Graph, Node, State
from etkit.quantize.outliers import is_outlier_part
from etkit.quantize.ranges import half_caches
from etkit.quantize.schemes import FLOAT, INT8, Quantized, Scheme, round_to_nearest
from etkit.quantize.vocabulary import is_frequent_part
from etkit.recipe import Recipe, Rule

aten: Any = torch.ops.aten

_NARROWEST = 32  # smaller matrices are gates: few bytes, and sensitive


def matrix_of(node: Node) -> Node | None:
    """The matrix of a linear layer or an embedding, if it is one of the checkpoint's."""
    matrix = (
        node.args[1] if node.op == aten.linear.default else node.args[0] if node.op == aten.embedding.default else None
    )
    if matrix is None or not matrix.fixed or is_outlier_part(matrix):
        return None
    return matrix if len(matrix.weights()) == 1 else None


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
        self.schemes: dict[str, Scheme] = {}
        self.shapes: dict[str, tuple[int, int]] = {}
        self.refitted: dict[str, str] = {}  # by module: why it didn't get the scheme that was asked for
        self.half_caches: set[State] = set()
        self._scratch = scratch
        self._calibrated: dict[str, Path] = {}
        decoders, encoders = list(decoders), list(encoders)
        if recipe.quantize != "none":
            self.half_caches = {state for graph in decoders for state in half_caches(graph)}
        users = _users_by_matrix([*decoders, *encoders])
        in_encoders, deciding = _users_by_matrix(encoders), []
        for key, nodes in users.items():
            rule = next(_matching_rules(recipe.rules, nodes), None)
            deciding.append(rule)
            self._assign(nodes[0], _of_rule(rule) if rule else _default(recipe, nodes, key in in_encoders))
        _check_rules(recipe, deciding, [node.module for nodes in users.values() for node in nodes])

    @property
    def bits(self) -> int:
        """The fewest that any matrix has."""
        return min((scheme.bits for scheme in self.schemes.values()), default=FLOAT.bits)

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
        result = None
        for rows, block in zip(row_slices(*matrix.shape), row_blocks(matrix), strict=True):
            part = rounding(block, scheme)
            if not part.scales.isfinite().all():
                raise EtkitError(f"The weights of {node.module} are not finite.", DIVERGED)
            if result is None:
                result = Quantized(
                    scheme, *(x.new_empty(matrix.shape[0], x.shape[1]) for x in (part.data, part.scales))
                )
            result.data[rows], result.scales[rows] = part.data, part.scales
        assert result is not None
        return result


def _users_by_matrix(graphs: Sequence[Graph]) -> dict[str, list[Node]]:
    """Linear layers come first: a tied table follows its head."""
    users: dict[str, list[Node]] = {}
    for node in (node for graph in graphs for node in graph.nodes if matrix_of(node)):
        users.setdefault(matrix_key(node), []).append(node)
    return {key: sorted(nodes, key=lambda node: node.op != aten.linear.default) for key, nodes in users.items()}


def _matching_rules(rules: Sequence[Rule], users: Sequence[Node]) -> Iterator[Rule]:
    return (rule for node in users for rule in rules if fnmatch.fnmatch(node.module, rule.match))


def _check_rules(recipe: Recipe, deciding: Sequence[Rule | None], modules: Sequence[str]) -> None:
    for rule in recipe.rules:
        if not fnmatch.filter(modules, rule.match):
            examples = ", ".join(dict.fromkeys([*modules[:4], modules[-1]]))
            raise UsageError(
                f"The rule for '{rule.match}' matches no layer.", f"This model's layers are named like {examples}."
            )
        if not any(rule is other for other in deciding):
            recipe.without_effect("rules", f"The rule for '{rule.match}'", "other rules decide all of its layers")


def _of_rule(rule: Rule) -> Scheme:
    return {"none": FLOAT, "int8": INT8, "int4": Scheme(4, rule.group or None)}[rule.quantize]


def _default(recipe: Recipe, users: Sequence[Node], in_encoder: bool) -> Scheme:
    matrix = matrix_of(users[0])
    assert matrix is not None
    is_convolution = math.prod(matrix.weights()[0].shape[2:]) > 1  # these read raw pixels or audio
    if recipe.quantize == "none" or is_convolution or min(matrix.shape) < _NARROWEST:
        return FLOAT
    is_table = any(node.op == aten.embedding.default for node in users)
    is_frequent = is_frequent_part(matrix) or (is_table and matrix.op == WEIGHT)  # a small table is not divided
    return INT8 if recipe.quantize == "int8" or in_encoder or is_frequent else Scheme(4, 32)
