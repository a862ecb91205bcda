"""The inputs' dynamic sizes while a function is traced: symbols, and the decisions that were taken by them."""

import contextlib
import functools
import math
import operator
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from etkit.errors import UnsupportedError
from etkit.graph import dims
from etkit.graph.dims import Dim, Size

Decider = Literal["model", "torch", "tracer"]

_EVERY_VALUE_TO = 1 << 21  # twice the longest context. Only samples go further, and only into etkit's own log-mel.
_MOST_COMBINATIONS = 1 << 24  # of the sizes in one decision
_ON_ARRAYS = dims.FUNCTIONS | {"Max": np.maximum, "Min": np.minimum, "Pow": operator.pow}
_RELATIONS = {
    "==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal,
}  # fmt: skip
_CONNECTIVES = {sympy.And: np.logical_and, sympy.Or: np.logical_or}


class Sizes(ShapeEnv):
    """A branch on a size is traced one way only, so it has to go that way for every value.

    PyTorch takes a symbol to be at least 2, and says nothing of a branch that only 1 would take. That is right for
    its own shortcuts, which give the same result either way. The tracer's decisions are checked at 1 too. So are the
    model's, but one that differs only there may be such a shortcut, and is left for the tracer to try.
    """

    def __init__(self, ranges: Mapping[Size, range]) -> None:
        super().__init__()
        self.ints: dict[Size, Any] = {}  # each size as PyTorch computes with it
        self._by_symbol: dict[sympy.Symbol, Size] = {}
        self._values: dict[Size, np.ndarray] = {}
        hints: set[int] = set()
        for size, values in ranges.items():
            # The bound is often a round number, and that or two equal sizes would invite special cases.
            hint = max(set(range(max(values[-1] - len(ranges), 2), values[-1])) - hints, default=2 + len(hints))
            hints.add(hint)
            symbol = self.create_symbol(hint, ConstantSource(size.name), DimDynamic.DYNAMIC)
            self.ints[size], self._by_symbol[symbol] = self.create_symintnode(symbol, hint=hint), size
            first = values[:_EVERY_VALUE_TO]
            self._values[size] = np.append(np.arange(first.start, first.stop), values[-1])
        self.decider: Decider = "model"
        self._guards_checked = 0
        self._lines: dict[Any, str] = {}  # where each decision was taken
        self._decisions: dict[Decider, set[Any]] = {"model": set(), "tracer": set()}

    @contextlib.contextmanager
    def decided_by(self, decider: Decider) -> Iterator[None]:
        before, self.decider = self.decider, decider
        try:
            yield
        finally:
            self.decider = before

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        known = len(self.guards)
        result = super().evaluate_expr(orig_expr, *args, **kwargs)
        conditions = [guard.expr for guard in self.guards[known:]]
        if self.decider != "torch" and orig_expr.free_symbols:
            conditions.append(_decision(orig_expr, result))
            self._decisions[self.decider].add(conditions[-1])
        for condition in conditions:
            self._lines[condition.xreplace(self._by_symbol)] = _traced_line()
        return result

    def check(self) -> set[Size]:
        """Refuse unless what was decided since the last check holds. Returns the sizes that have a branch for 1."""
        guards = [guard.expr for guard in self.guards[self._guards_checked :]]
        torchs = {guard for guard in guards if not _rules_out_one(guard)}
        models, tracers = self._decisions["model"], self._decisions["tracer"]
        self._decisions, self._guards_checked = {"model": set(), "tracer": set()}, len(self.guards)
        for condition in [*self._broken(tracers, least=1), *self._broken(models | torchs, least=2)]:
            line = self._lines.get(condition, "")
            raise UnsupportedError(f"it branches on {dims.described(condition)} ({condition}{line})")
        return {size for condition in self._broken(models, least=1) for size in condition.free_symbols}

    def _broken(self, conditions: set[Any], least: int) -> list[Any]:
        """Those that fail for some sizes of at least `least`."""
        renamed = [condition.xreplace(self._by_symbol) for condition in conditions]
        # A shortcut for a call that keeps all its positions is tried like one for a single position.
        shortcuts = {sympy.Ne(dims.KEPT, dims.LENGTH), sympy.Ne(dims.LENGTH, dims.KEPT)}
        renamed = [sympy.Ne(dims.LENGTH, 1) if condition in shortcuts else condition for condition in renamed]
        return [condition for condition in renamed if not np.all(_holds(condition, self._grid(condition, least)))]

    def _grid(self, condition: Any, least: int) -> dict[Size, np.ndarray]:
        """Every combination of the sizes in `condition`."""
        axes = {size: values[values >= least] for size, values in self._values.items() if condition.has(size)}
        if math.prod(map(len, axes.values())) > _MOST_COMBINATIONS:
            raise UnsupportedError(f"it branches on {dims.described(condition)}, which have too many values to try")
        return dict(zip(axes, np.meshgrid(*axes.values(), sparse=True, indexing="ij"), strict=True))

    def dim(self, number: torch.SymInt | torch.SymFloat) -> Dim:
        """A size, or a number computed from sizes, in the graph's terms."""
        expression: Any = number.node._expr
        if expression.free_symbols - self._by_symbol.keys():
            raise UnsupportedError("a size depends on the values in a tensor, and a graph's can't")
        dim = dims.plain(expression.xreplace(self._by_symbol))
        bounds = {size: int(values[-1]) for size, values in self._values.items()}
        dims.evaluate(dim, bounds)  # refuses now what a backend couldn't compute
        return dim


def _rules_out_one(guard: Any) -> bool:
    """That a size is not 1, in any of PyTorch's spellings."""
    if not isinstance(guard, sympy.Ne):
        return isinstance(guard, sympy.GreaterThan) and guard.rhs == 2
    return guard.rhs == 1 or (guard.rhs == 0 and type(guard.lhs).__name__ == "Mod" and guard.lhs.args[0] == 1)


def _decision(expression: Any, result: Any) -> Any:
    if isinstance(expression, sympy.Expr):  # it is used as a plain number
        return sympy.Eq(expression, result)
    return expression if result else sympy.Not(expression)


def _traced_line() -> str:
    """The innermost line that is neither PyTorch's nor the tracer's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith(("torch", __package__)):
            return f", at {Path(frame.f_code.co_filename).name}:{line}"
    return ""


def _holds(condition: Any, sizes: Mapping[Size, np.ndarray]) -> Any:
    if condition in (sympy.true, sympy.false):
        return bool(condition)
    if isinstance(condition, sympy.Not):
        return np.logical_not(_holds(condition.args[0], sizes))
    if connective := _CONNECTIVES.get(type(condition)):
        return functools.reduce(connective, (_holds(part, sizes) for part in condition.args))
    left, right = (dims.evaluate(side, sizes, _ON_ARRAYS) for side in condition.args)
    return _RELATIONS[condition.rel_op](left, right)
