"""The steps around a decoder's own, by which it guesses tokens. docs/drafting.md has the idea and the policy.

A token is a row of the decoder's input: an id, or an embedding. Guesses are copies of earlier rows.
"""

import math

import sympy
import torch

from etkit.backends.xnnpack import nodes
from etkit.backends.xnnpack.lowering import START, Lowering
from etkit.backends.xnnpack.method import Jump, Method, Scalar, Value
from etkit.graph.dims import KEPT, LENGTH, ROUTED, Dim

# At least 3, so that a reply's first two calls never draft: the export's audit follows those inside the file.
_SHORTEST_MATCH = 3
_SHORTEST_IN_A_MIXTURE = 8  # where each guess also reads experts of its own
_KEYED_CHANNELS = 64  # of an embedding, whose sum stands for it in the search


def _variable(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True)


# These last from call to call.
_NEXT = _variable("next")  # the position after the last call's tokens
_GUESSED = _variable("guessed")  # by the last pass through the model
_TAKEN = _variable("taken")  # those guesses that have come true
_DOUBT = _variable("doubt")  # how much longer than the shortest a match has to be
# And these don't.
_SOURCE = _variable("source")  # where the tokens start that followed the match
_MATCH = _variable("match")
_IS_HIT = _variable("is_hit")
_IS_NEXT = _variable("is_next")  # the call has one token, which follows the last call's


def with_drafts(decoder: Lowering) -> tuple[Method, list[Value]]:
    """A method of the same inputs, and its one row of logits."""
    return _Drafter(decoder).build()


class _Drafter:
    def __init__(self, decoder: Lowering) -> None:
        [self._logits], self._decoder = decoder.outputs, decoder
        decoder.method.flush()
        self._tokens, self._positions = (Value(value.shape, value.dtype) for value in decoder.method.inputs)
        [lookup] = decoder.users[decoder.graph.inputs[1]]  # which fails for a position outside the context
        self._valid = decoder.value(lookup.args[0])
        self._context, self._most = self._valid.shape[0], decoder.method.bounds[KEPT] - 1
        bounds = decoder.method.bounds | {START: self._context, _GUESSED: self._most}
        self._method = method = Method(decoder.method.writer, bounds, [self._tokens, self._positions])
        method.symbols |= {name: Scalar() for name in (_NEXT, _GUESSED, _TAKEN, _DOUBT, _IS_HIT, _IS_NEXT)}
        method.symbols[LENGTH] = method.scalar_kernel("aten::sym_size.int", self._tokens, 1)
        method.symbols[START] = self._number(method.view(self._positions, (1,)))
        self._width = math.prod(self._tokens.shape[2:])
        self._history = _lasting((1, self._context, 1, self._width), self._tokens.dtype)
        self._keys = _lasting((1, self._context, 1, 1), torch.float32)
        # At index i: how many of the latest tokens equal those just before position i.
        self._runs = _lasting((self._context + 1,), torch.float32)
        self._kept = _lasting((1, self._most + 1, self._logits.shape[2]), self._logits.dtype)

    def build(self) -> tuple[Method, list[Value]]:
        method = self._method
        rows = method.view(self._tokens, (1, LENGTH, 1, self._width))
        self._compare_with_guess(rows)
        method.kernel("aten::index_select.out", self._valid, 0, self._positions, out=Value((LENGTH,), torch.int64))
        self._write(rows, self._history, START)
        keys = self._keys_of(rows)
        self._write(keys, self._keys, START)
        with method.only_if("eq", _IS_NEXT, 1):
            self._extend_runs(method.view(keys, (1,)))
        with method.only_if("eq", _IS_HIT, 1):
            self._set(_TAKEN, _TAKEN + 1)
        with method.only_if("eq", _IS_HIT, 0):
            self._weigh_last_draft()
            self._guess()
            self._run_decoder()
        self._set(_NEXT, START + LENGTH)
        return method, [self._rows(self._kept, _TAKEN, 1)]

    def _compare_with_guess(self, rows: Value) -> None:
        method = self._method
        self._set(_IS_HIT, 0)
        self._set(_IS_NEXT, 0)
        with method.only_if("eq", LENGTH, 1), method.only_if("eq", START, _NEXT), method.only_if("gt", START, 0):
            self._set(_IS_NEXT, 1)
            with method.only_if("lt", _TAKEN, _GUESSED):
                guess = self._rows(self._history, START, 1)
                differs = method.kernel("aten::ne.Tensor_out", rows, guess, out=Value(rows.shape, torch.bool))
                any_differs = method.kernel("aten::any.all_out", differs, out=Value((), torch.bool))
                with method.only_if("eq", self._number(any_differs), False):
                    self._set(_IS_HIT, 1)
        self._set(_NEXT, -1)  # a call that fails leaves nothing to go on from
        with method.only_if("eq", _IS_NEXT, 0):
            method.kernel("aten::zeros.out", self._runs.shape, out=self._runs)
            for variable in (_GUESSED, _TAKEN, _DOUBT):
                self._set(variable, 0)

    def _keys_of(self, rows: Value) -> Value:
        method, keys = self._method, Value((1, LENGTH, 1, 1), torch.float32)
        if self._width == 1:
            return method.kernel("aten::_to_copy.out", rows, False, None, out=keys)
        start = Value((1, LENGTH, 1, min(self._width, _KEYED_CHANNELS)), rows.dtype)
        method.kernel("aten::slice_copy.Tensor_out", rows, 3, 0, start.shape[3], 1, out=start)
        return method.kernel("aten::sum.IntList_out", start, [3], True, None, out=keys)

    def _extend_runs(self, key: Value) -> None:
        """Each run grows by one where the earlier token equals the new one, and else ends."""
        method = self._method
        earlier, runs, longer = (method.view(*part) for part in (
            (self._keys, (START,)), (self._runs, (START,)), (self._runs, (START,), 1),
        ))  # fmt: skip
        distance = nodes.unary(method, "Abs", nodes.binary(method, "Subtract", earlier, key))
        grown = nodes.binary(method, "Add", runs, 1.0)
        grown = nodes.binary(method, "Subtract", grown, nodes.binary(method, "Multiply", distance, 1e30))
        method.copy(nodes.binary(method, "Maximum", grown, 0.0), longer)

    def _weigh_last_draft(self) -> None:
        """A draft of which nothing came true raises the doubt, and one that was mostly right clears it."""
        method = self._method
        with method.only_if("gt", _GUESSED, 0):
            with method.only_if("eq", _TAKEN, 0):
                self._set(_DOUBT, _DOUBT + 1)
            with method.only_if("ge", 2 * _TAKEN, _GUESSED + 1):
                self._set(_DOUBT, 0)
        self._set(_GUESSED, 0)
        self._set(_TAKEN, 0)

    def _guess(self) -> None:
        """What followed the longest match, and the earliest of equals. The longer it is, the more is guessed."""
        method, is_mixture = self._method, ROUTED in self._decoder.graph.sizes
        with method.only_if("eq", _IS_NEXT, 1):
            best = Value((), torch.int64)
            method.kernel("aten::argmax.out", method.view(self._runs, (START + 1,)), None, False, out=best)
            method.symbols[_SOURCE] = self._number(best)
            run = method.kernel(
                "aten::slice_copy.Tensor_out", self._runs, 0, _SOURCE, _SOURCE + 1, 1, out=Value((1,), torch.float32)
            )
            whole = method.kernel("aten::_to_copy.out", run, False, None, out=Value((1,), torch.int64))
            method.symbols[_MATCH] = self._number(whole)
            with method.only_if("ge", _MATCH - _DOUBT, _SHORTEST_IN_A_MIXTURE if is_mixture else _SHORTEST_MATCH):
                known, room = START + 1 - _SOURCE, self._context - 1 - START
                wanted = 2 * (_MATCH - _DOUBT - 1)
                self._set(_GUESSED, sympy.Min(wanted, self._most, known, room, evaluate=False))

    def _run_decoder(self) -> None:
        method, body = self._method, self._decoder.method
        tokens, positions = body.inputs
        with method.only_if("eq", _GUESSED, 0):
            method.copy(self._tokens, tokens)
            method.copy(self._positions, positions)
        with method.only_if("gt", _GUESSED, 0):
            self._write(self._rows(self._history, _SOURCE, _GUESSED), self._history, START + 1)
            drafted = self._rows(self._history, START, _GUESSED + 1)
            method.copy(method.view(drafted, (1, _GUESSED + 1, *tokens.shape[2:])), tokens)
            method.kernel("aten::arange.start_out", START, START + _GUESSED + 1, 1, out=positions)
        method.assign(self._decoder.guesses, _GUESSED)
        shift = len(method.steps)
        method.steps += [Jump(s.condition, s.target + shift) if isinstance(s, Jump) else s for s in body.steps]
        method.copy(self._logits, method.view(self._kept, (1, _GUESSED + 1, self._kept.shape[2])))

    def _set(self, variable: sympy.Symbol, value: Dim) -> None:
        self._method.assign(self._method.symbols[variable], value)

    def _number(self, tensor: Value) -> Scalar:
        return self._method.scalar_kernel("aten::_local_scalar_dense", tensor)

    def _rows(self, table: Value, start: Dim, count: Dim) -> Value:
        rows = Value((1, count, *table.shape[2:]), table.dtype)
        return self._method.kernel("aten::slice_copy.Tensor_out", table, 1, start, start + count, 1, out=rows)

    def _write(self, rows: Value, table: Value, start: Dim) -> None:
        self._method.kernel("llama::update_cache.out", rows, table, start, out=Value((1,), rows.dtype))


def _lasting(shape: tuple[Dim, ...], dtype: torch.dtype) -> Value:
    return Value(shape, dtype, persistent=True, for_drafts=True)
