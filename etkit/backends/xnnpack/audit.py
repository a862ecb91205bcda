"""Hold a quantized .pte to the float tolerance, although it rounds.

Rounding is chaotic: two right computations that differ in the last bit end up as far apart as either is from the
original. So the graph is computed beside the file, and after each step that rounds it goes on from the file's
values. What lies between two such steps then has to agree as floats do, and each step is checked by itself.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from etkit.backends.base import Sequences
from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.probe import Probe
from etkit.errors import Fault
from etkit.graph import ops, sweep
from etkit.graph.evaluate import Call
from etkit.graph.ir import Node
from etkit.quantize.schemes import FLOAT, Quantized
from etkit.quantize.survey import score_size
from etkit.spec.fidelity import FLOAT_TOLERANCE

aten: Any = torch.ops.aten

_ROWS = 24  # of a product's input, that are multiplied again
_HALF_STEP = torch.finfo(torch.float16).eps
_TIE = 1e-3  # of a step: an activation this close to halfway may be rounded either way


class Audit:
    """One method's calls. `run` raises a Fault, or returns the largest error."""

    def __init__(self, lowering: Lowering, probe: Probe) -> None:
        self._graph, self._plan, self._probe = lowering.graph, lowering.quantization, probe
        self._largest = 0.0

    def run(self, sequences: Sequences) -> float:
        """The results in `sequences` are what the bundle's own file gave."""
        inputs = []
        for sequence in sequences:
            inputs.append([call.inputs for call in sequence])
        expected = sweep.sweep(self._graph, inputs, self._compute)
        of_file = [call.results for sequence in sequences for call in sequence]
        versions: list[Iterable[Sequence[Tensor]]] = [zip(*of_file, strict=True)]
        if self._probe.parts:
            versions.append(self._probe.outputs())
        for version in versions:
            for found, wanted in zip(version, zip(*expected, strict=True), strict=True):
                self._require_result(found, wanted)
        return self._largest

    def _require_result(self, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        """One of the method's results, in each call."""
        for own, wanted in zip(found, expected, strict=True):
            if own.shape != wanted.shape:
                raise Fault(f"the written file gives the shape {list(own.shape)}, and its graph {list(wanted.shape)}")
            self._require("its result", _matrix([torch.atleast_1d(own)]), _matrix([torch.atleast_1d(wanted)]))

    def _compute(self, node: Node, calls: Sequence[Call]) -> None:
        if node.op is ops.store and node.args[0] in self._plan.half_caches:
            self._store(node, calls)
        elif node.op is ops.hold and node.args[0] in self._plan.half_caches:
            self._hold(node, calls)
        elif node in self._plan.half_attention:
            self._half_attention(node, calls)
        elif node.op == aten.topk.default and self._plan.bits < FLOAT.bits:
            self._choice(node, calls)
        elif self._plan.scheme(node) == FLOAT:
            sweep.compute(node, calls)
        elif node.op == aten.embedding.default:
            table = self._matrix_of(node)
            for call in calls:
                ids = call.values[node.args[1]]
                call.values[node] = table.rows(ids.flatten()).dequantized().reshape(*ids.shape, -1)
        else:
            self._product(node, calls)

    def _seen(self, node: Node, calls: Sequence[Call]) -> list[list[Tensor]]:
        def of_calls(contents: list[Tensor]) -> list[Tensor]:
            return [contents[call.number] for call in calls]

        return [of_calls(contents) for contents in self._probe.seen(node)]

    def _matrix_of(self, node: Node) -> Quantized:
        matrix = self._plan.matrix(node)
        assert isinstance(matrix, Quantized)
        return matrix

    def _store(self, node: Node, calls: Sequence[Call]) -> None:
        [stored], new = self._seen(node, calls), node.args[1]
        stored = [halves.transpose(1, 2) for halves in stored]  # the file has a token's heads together
        self._require_halved(node, _matrix(stored), sweep.rows_of(calls, new))
        for call, halves in zip(calls, stored, strict=True):
            exact, call.values[new] = call.values[new], halves.float()
            sweep.compute(node, [call])
            call.values[new] = exact

    def _hold(self, node: Node, calls: Sequence[Call]) -> None:
        [held] = self._seen(node, calls)
        sweep.compute(node, calls)
        for call, halves in zip(calls, held, strict=True):
            self._require_halved(node, _matrix([halves]), _matrix([call.values[node]]))
            call.values[node] = halves.float()

    def _require_halved(self, node: Node, found: Tensor, expected: Tensor) -> None:
        half = torch.finfo(torch.float16)
        rounding = (expected.abs() + half.smallest_normal) * half.eps / 2
        self._require(f"the cache of {node.module}", found, expected, rounding)

    def _half_attention(self, node: Node, calls: Sequence[Call]) -> None:
        """For one token it is in float16, whose error follows the size of the scores. For many it is exact."""
        [outputs], what = self._seen(node, calls), f"the attention of {node.module}"
        sweep.compute(node, calls)
        for call, output in zip(calls, outputs, strict=True):
            found, expected = (tensor.flatten(2)[0] for tensor in (output, call.values[node]))
            if len(found) == 1:
                size = score_size(*(call.values[source] for source in node.args[:2]))
                error = float((found - expected).norm() / expected.norm().clamp(min=1e-20))
                if not error <= FLOAT_TOLERANCE + _HALF_STEP * (1 + size):
                    raise Fault(f"the written file differs from its graph in {what} (error {error:.2g})")
            else:
                self._require(what, found, expected)
            call.values[node] = output

    def _choice(self, node: Node, calls: Sequence[Call]) -> None:
        """A near tie may go either way. So the file's choices stand, if their scores are those of the best."""
        [choices], axis = self._seen(node, calls), node.args[2] if len(node.args) > 2 else -1
        sweep.compute(node, calls)
        for call, chosen in zip(calls, choices, strict=True):
            scores, best = call.values[node.args[0]].gather(axis, chosen), call.values[node][0]
            found, expected = (_matrix([x.movedim(axis, -1).sort().values.nan_to_num(0, 0, 0)]) for x in (scores, best))
            self._require(f"the choices of {node.module}", found, expected)
            call.values[node] = scores, chosen

    def _product(self, node: Node, calls: Sequence[Call]) -> None:
        inputs, outputs = self._seen(node, calls)
        rows = _matrix(inputs)
        self._require(f"the input of {node.module}", rows, sweep.rows_of(calls, node.args[0]))
        chosen = torch.linspace(0, len(rows) - 1, min(_ROWS, len(rows))).round().long()
        rounded, doubts = _as_int8(rows[chosen])
        matrix, ties = self._matrix_of(node), doubts.any(0)
        slack = []

        def blocks() -> Iterator[Tensor]:
            for block in matrix.blocks():
                slack.append(doubts[:, ties] @ block[:, ties].abs().T)
                yield block

        expected = sweep.linear(node, rounded, blocks())
        self._require(f"the product of {node.module}", _matrix(outputs)[chosen], expected, torch.cat(slack, 1))
        for call, output in zip(calls, outputs, strict=True):
            call.values[node] = output

    def _require(self, what: str, found: Tensor, expected: Tensor, slack: Tensor | float = 0) -> None:
        """Each element's error, beyond `slack`, is measured against the size of its row."""
        sizes = expected.norm(dim=1) / expected.shape[1] ** 0.5
        sizes = sizes.clamp(min=float(sizes.median()) / 100 + 1e-20)  # a row may cancel to nearly nothing
        error = float((((found - expected).abs_() - slack).amax(1) / sizes).max())
        if not error <= FLOAT_TOLERANCE:
            raise Fault(f"the written file differs from its graph in {what} (error {error:.2g})")
        self._largest = max(self._largest, error)


def _matrix(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]).float()


def _as_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rows rounded to 256 levels that span each one's range and include zero; and a step where that is a near tie."""
    low, high = rows.amin(1, keepdim=True).clamp(max=0), rows.amax(1, keepdim=True).clamp(min=0)
    step = ((high - low) / 255).clamp(min=1e-30)
    levels = rows / step
    is_tie = ((levels - levels.floor()) - 0.5).abs() < _TIE
    return levels.round() * step, is_tie * step
