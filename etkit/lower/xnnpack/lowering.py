"""What is known while one graph becomes one method."""

from collections.abc import Callable
from typing import Any

import sympy

from etkit.graph.dims import LENGTH
from etkit.graph.evaluate import fold
from etkit.graph.ir import Graph, Node, State
from etkit.lower.xnnpack.method import Method, Value
from etkit.pte.file import Writer
from etkit.quantize.plan import Plan

START = sympy.Symbol("start", integer=True, nonnegative=True)  # the position of a call's first token


class Lowering:
    def __init__(self, graph: Graph, writer: Writer, quantization: Plan) -> None:
        self.method = Method(writer, {LENGTH: graph.max_length})
        self.quantization = quantization
        self.is_decoder = bool(graph.states)
        self.head = graph.head()
        self.values = {node: Value(node.shape, node.dtype) for node in graph.inputs}
        self.users = graph.users()
        # The steps that round, for a probe: a product's input and output, and what goes into a float16 cache.
        self.rounded: dict[Node, tuple[Value, ...]] = {}
        self._output = graph.output
        self._shared: dict[Any, Any] = {}
        self.method.inputs = list(self.values.values())
        first = self.method.inputs[0]
        if LENGTH in first.shape:
            self.method.symbols[LENGTH] = self.method.scalar_kernel(
                "aten::sym_size.int", first, first.shape.index(LENGTH)
            )

    @property
    def output(self) -> Value:
        return self.value(self._output)

    def value(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = self.method.constant(fold(node))
        return self.values[node]

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What several nodes share, made for the first of them."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def state(self, state: State) -> Value:
        return self.once(state, lambda: Value(state.shape, state.dtype, persistent=True))

    def start(self, position: Node) -> sympy.Symbol:
        """START, read from the positions when it is first needed."""
        if START not in self.method.symbols:
            first = self.method.view(self.value(position), (1,))
            self.method.symbols[START] = self.method.scalar_kernel("aten::_local_scalar_dense", first)
        return START
