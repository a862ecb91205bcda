"""Which scheme each matrix gets, and its quantized form when the backend asks for it."""

import fnmatch
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from etkit.errors import DIVERGED, EtkitError, UsageError
from etkit.graph.evaluate import BLOCK, fold, row_blocks, row_slices
from etkit.graph.ir import INPUT, Graph, Node, State
from etkit.quantize.matrices import (
    is_large_table,
    matrix_argument,
    matrix_key,
    matrix_of,
    router_keys,
    stored_matrices,
    users_by_matrix,
)
from etkit.quantize.ranges import HalfAttention
from etkit.quantize.schemes import FLOAT, INT8, Quantized, Scheme, round_to_nearest
from etkit.quantize.vocabulary import is_frequent_part
from etkit.spec.recipe import Recipe, Rule

aten: Any = torch.ops.aten

_NARROWEST = 32  # smaller matrices are gates: few bytes, and sensitive


def chosen_schemes(
    recipe: Recipe, decoders: Sequence[Graph], encoders: Sequence[Graph], sensitive: Collection[str] = (),
    needs_groups: bool = False,
) -> dict[str, Scheme]:  # fmt: skip
    """By matrix: what its first rule says, or else the default. `sensitive` modules keep eight bits."""
    in_encoders, routers, schemes = users_by_matrix(encoders), router_keys(decoders), {}
    for key, users in users_by_matrix([*decoders, *encoders]).items():
        rule, needs_int8 = _deciding_rule(recipe.rules, users), key in in_encoders or users[0].module in sensitive
        default = FLOAT if key in routers else _default(recipe, users, needs_int8, needs_groups)
        schemes[key] = _of_rule(rule) if rule else default
    return schemes


class Plan:
    """The schemes of one export. Calibrated matrices wait in `scratch` until they are written."""

    def __init__(
        self,
        recipe: Recipe,
        decoders: Iterable[Graph],
        encoders: Iterable[Graph],
        scratch: Path,
        sensitive: Collection[str] = (),
        needs_groups: bool = False,
    ) -> None:
        self.schemes: dict[str, Scheme] = {}
        self.shapes: dict[str, tuple[int, int]] = {}
        self.refitted: dict[str, str] = {}  # by module: why it didn't get the scheme that was asked for
        self.half_caches: set[State] = set()
        self.half_attention: dict[Node, HalfAttention] = {}
        self._scratch = scratch
        self._calibrated: dict[str, Path] = {}
        decoders, encoders = list(decoders), list(encoders)
        users = users_by_matrix([*decoders, *encoders])
        _check_rules(recipe, list(users.values()))
        for key, scheme in chosen_schemes(recipe, decoders, encoders, sensitive, needs_groups).items():
            self._assign(users[key][0], scheme)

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
            return fold(matrix_argument(node))
        if path := self._calibrated.get(matrix_key(node)):
            return Quantized(self.scheme(node), **load_file(path))
        return self.quantized(node, round_to_nearest)

    def quantized(self, node: Node, rounding: Callable[[Tensor, Scheme], Quantized], size: int = BLOCK) -> Quantized:
        """`rounding` is given blocks of `size` elements."""
        matrix, scheme = matrix_argument(node), self.scheme(node)
        result = None
        height, width = matrix.shape
        for rows, block in zip(row_slices(height, width, size), row_blocks(matrix, size), strict=True):
            part = rounding(block, scheme)
            if not part.scales.isfinite().all():
                raise EtkitError(f"The weights of {node.module} are not finite.", DIVERGED)
            if result is None:
                result = Quantized(scheme, *(x.new_empty(height, x.shape[1]) for x in (part.data, part.scales)))
            result.data[rows], result.scales[rows] = part.data, part.scales
        assert result is not None
        return result


def _deciding_rule(rules: Sequence[Rule], users: Sequence[Node]) -> Rule | None:
    return next((rule for node in users for rule in rules if fnmatch.fnmatch(node.module, rule.match)), None)


def _check_rules(recipe: Recipe, matrices: Sequence[Sequence[Node]]) -> None:
    modules = [node.module for users in matrices for node in users]
    deciding = [_deciding_rule(recipe.rules, users) for users in matrices]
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


def _default(recipe: Recipe, users: Sequence[Node], needs_int8: bool, needs_groups: bool) -> Scheme:
    matrix = matrix_of(users[0])
    assert matrix is not None
    is_convolution = math.prod(stored_matrices(matrix)[0].shape[2:]) > 1  # these read raw pixels or audio
    if recipe.quantize == "none" or is_convolution or min(matrix.shape) < _NARROWEST:
        return FLOAT
    is_table = any(node.op == aten.embedding.default for node in users)
    if users[0].op == aten.embedding.default and not is_large_table(matrix) and users[0].args[1].op != INPUT:
        return FLOAT  # of positions: every text has the same rows, so their errors add up
    is_small_table = is_table and matrix.op != aten.slice.Tensor  # a large one is divided
    if recipe.quantize == "int8" or needs_int8 or is_small_table or is_frequent_part(matrix):
        return INT8
    # One scale a row is the faster kernel, and takes calibration. A table that is only looked up runs no kernel.
    is_calibrated = recipe.calibration != "none" and users[0].op == aten.linear.default
    return Scheme(4) if is_calibrated and not needs_groups else Scheme(4, 32)
