"""Sizes that differ from call to call, and the dimensions that are computed from them."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

import sympy
import torch

from etkit.errors import UnsupportedError

Size: TypeAlias = sympy.Symbol
Dim: TypeAlias = int | sympy.Expr  # an expression of sizes
Shape: TypeAlias = tuple[Dim, ...]


def size(name: str) -> Size:
    return sympy.Symbol(name, integer=True, positive=True)


LENGTH = size("length")  # of a decoder's input, or of a clip
ROUTED = size("routed")  # the rows that the running expert is given
KEPT = size("kept")  # the last positions of a call whose logits it computes: 1, unless it drafts

FUNCTIONS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def is_dynamic(dim: object) -> bool:
    return isinstance(dim, sympy.Expr)


def plain(dim: Dim) -> Dim:
    """`dim` as an int, if it is one."""
    return int(dim) if isinstance(dim, sympy.Integer) else dim


def evaluate(dim: Any, values: Mapping[Size, Any], functions: Mapping[str, Any] = FUNCTIONS) -> Any:
    """Compute a Dim from its symbols' values; anything else stays. Other `functions` can emit the computation."""
    dim = plain(dim)
    if not is_dynamic(dim):
        return dim
    if dim in values:
        return values[dim]
    kind = type(dim).__name__
    if kind == "CeilToInt" and type(dim.args[0]).__name__ == "IntTrueDiv":
        top, bottom = dim.args[0].args
        return functions["FloorDiv"](*(evaluate(part, values, functions) for part in (top + bottom - 1, bottom)))
    if kind not in functions:
        raise UnsupportedError(f"it computes {dim} from {described(dim)}, where a graph has only whole numbers")
    return functools.reduce(functions[kind], (evaluate(part, values, functions) for part in dim.args))


def evaluate_shape(shape: Shape, values: Mapping[Size, Any]) -> list[Any]:
    return [evaluate(dim, values) for dim in shape]


def elements(shape: Shape, values: Mapping[Size, int]) -> int:
    return math.prod(evaluate_shape(shape, values))


def described(expression: Any) -> str:
    """The sizes in `expression`, for a message."""
    return f"the input's {' and '.join(sorted(map(str, expression.free_symbols)))}"
