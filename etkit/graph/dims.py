"""Sizes that depend on the input's length."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from etkit.errors import UnsupportedError

Dim = Any  # an int, or a sympy expression of LENGTH
Shape = tuple[Dim, ...]

LENGTH = sympy.Symbol("length", integer=True, positive=True)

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


def is_dynamic(dim: Dim) -> bool:
    return isinstance(dim, sympy.Expr)


def plain(dim: Dim) -> Dim:
    """`dim` as an int, if it is one."""
    return int(dim) if isinstance(dim, sympy.Integer) else dim


def evaluate(dim: Dim, values: Mapping[sympy.Symbol, Any], functions: Mapping[str, Any] = FUNCTIONS) -> Any:
    """Compute `dim` from its symbols' values. With other `functions` this emits the computation instead."""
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
        raise UnsupportedError(f"it computes {dim} from the input's length, where a graph has only whole numbers")
    return functools.reduce(functions[kind], (evaluate(part, values, functions) for part in dim.args))
