"""The input's length while a function is traced: a symbol, and the decisions that were taken by it."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from etkit.errors import UnsupportedError
from etkit.graph import dims
from etkit.graph.dims import LENGTH, Dim

Decider = Literal["model", "torch", "tracer"]

_EVERY_LENGTH_TO = 1 << 21  # twice the longest context. Only samples go further, and only into etkit's own log-mel.
_ON_ARRAYS = dims.FUNCTIONS | {"Max": np.maximum, "Min": np.minimum, "Pow": operator.pow}
_RELATIONS = {
    "==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal,
}  # fmt: skip
_CONNECTIVES = {sympy.And: np.logical_and, sympy.Or: np.logical_or}


class Lengths(ShapeEnv):
    """A branch on the length is traced one way only, so it has to go that way for every length.

    PyTorch takes a symbol to be at least 2, and says nothing of a branch that only 1 would take. That is right for
    its own shortcuts, which give the same result either way. The tracer's decisions are checked at 1 too. So are the
    model's, but one that differs only there may be such a shortcut, and is left for the tracer to try.
    """

    def __init__(self, lengths: range) -> None:
        super().__init__()
        first = lengths[:_EVERY_LENGTH_TO]
        self._lengths = np.append(np.arange(first.start, first.stop), lengths[-1])
        hint = max(lengths[-1] - 1, 2)  # the bound is often a round number, which invites special cases
        self._symbol = self.create_symbol(hint, ConstantSource("length"), DimDynamic.DYNAMIC)
        self.length = self.create_symintnode(self._symbol, hint=hint)
        self._decider: Decider = "model"
        self._guards_checked = 0
        self._decisions: dict[Decider, set[Any]] = {"model": set(), "tracer": set()}

    @contextlib.contextmanager
    def decided_by(self, decider: Decider) -> Iterator[None]:
        before, self._decider = self._decider, decider
        try:
            yield
        finally:
            self._decider = before

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().evaluate_expr(orig_expr, *args, **kwargs)
        if self._decider != "torch" and orig_expr.free_symbols:
            if isinstance(orig_expr, sympy.Expr):  # it is used as a plain number
                self._decisions[self._decider].add(sympy.Eq(orig_expr, result))
            else:
                self._decisions[self._decider].add(orig_expr if result else sympy.Not(orig_expr))
        return result

    def check(self) -> bool:
        """Refuse unless what was decided since the last check holds. True if the model has a branch for length 1."""
        guards = [guard.expr for guard in self.guards[self._guards_checked :]]
        torchs = {guard for guard in guards if not (isinstance(guard, sympy.Ne) and guard.rhs == 1)}
        decisions, several = self._decisions, self._lengths[self._lengths > 1]
        self._decisions, self._guards_checked = {"model": set(), "tracer": set()}, len(self.guards)
        for conditions, lengths in ((decisions["tracer"], self._lengths), (decisions["model"] | torchs, several)):
            for condition in self._broken(conditions, lengths):
                raise UnsupportedError(f"it branches on the input's length ({condition})")
        return bool(self._broken(decisions["model"], self._lengths[:1]))

    def _broken(self, conditions: set[Any], lengths: np.ndarray) -> list[Any]:
        renamed = (condition.xreplace({self._symbol: LENGTH}) for condition in conditions)
        return [condition for condition in renamed if not np.all(_holds(condition, lengths))]

    def dim(self, size: torch.SymInt | torch.SymFloat) -> Dim:
        """A size, or a number computed from one, in the graph's terms."""
        expression: Any = size.node._expr
        if expression.free_symbols - {self._symbol}:
            raise UnsupportedError("a size depends on the values in a tensor, and a graph's can't")
        dim = dims.plain(expression.xreplace({self._symbol: LENGTH}))
        dims.evaluate(dim, {LENGTH: int(self._lengths[-1])})  # refuses now what a backend couldn't compute
        return dim


def _holds(condition: Any, lengths: np.ndarray) -> Any:
    if condition in (sympy.true, sympy.false):
        return bool(condition)
    if isinstance(condition, sympy.Not):
        return np.logical_not(_holds(condition.args[0], lengths))
    if connective := _CONNECTIVES.get(type(condition)):
        return functools.reduce(connective, (_holds(part, lengths) for part in condition.args))
    left, right = (dims.evaluate(side, {LENGTH: lengths}, _ON_ARRAYS) for side in condition.args)
    return _RELATIONS[condition.rel_op](left, right)
