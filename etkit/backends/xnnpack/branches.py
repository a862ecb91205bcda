"""Where the two sides of a conditional meet again. Their own nodes lie behind jumps: see `Lowering.only_when`."""

from collections.abc import Sequence

from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import Value
from etkit.graph.ir import Condition, Node, Several


def join(
    lowering: Lowering, node: Several, predicate: Node, if_true: Sequence[Node], if_false: Sequence[Node]
) -> list[Value]:
    results = [Value(result.shape, result.dtype) for result in node.results]
    for holds, side in ((True, if_true), (False, if_false)):
        with lowering.only_when([Condition(predicate, holds)]):
            for source, result in zip(side, results, strict=True):
                lowering.method.copy(lowering.value(source), result)
    return results
