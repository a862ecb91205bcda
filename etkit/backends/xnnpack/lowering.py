"""What is known while one graph becomes one method."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy

from etkit.backends.xnnpack.method import Method, Scalar, Value
from etkit.graph import ops
from etkit.graph.dims import KEPT
from etkit.graph.evaluate import fold
from etkit.graph.ir import Condition, Graph, Node, State
from etkit.pte.file import Writer
from etkit.quantize.plan import Plan

START = sympy.Symbol("start", integer=True, nonnegative=True)  # the position of a call's first token


class Lowering:
    def __init__(self, graph: Graph, writer: Writer, quantization: Plan) -> None:
        self.graph, self.quantization = graph, quantization
        self.method = Method(writer, graph.bounds)
        self.is_decoder = bool(graph.states)
        self.head = graph.head()
        self.users = graph.users()
        self.values = {node: Value(node.shape, node.dtype) for node in graph.inputs}
        self._when: tuple[Condition, ...] = ()
        for node in filter(self._is_rarely_read, graph.inputs):
            self.values[node].borrowed = True
        self.parts: dict[Node, Sequence[Value]] = {}  # of each call that has several results
        # The steps that round, for a probe: a product's input and output, what goes into a float16 cache, and a
        # router's choices.
        self.rounded: dict[Node, tuple[Value, ...]] = {}
        self._shared: dict[Any, Any] = {}
        self.method.inputs = list(self.values.values())
        for size, (number, axis) in graph.size_axes().items():
            source = self.method.inputs[number]
            self.method.symbols[size] = self.method.scalar_kernel("aten::sym_size.int", source, axis)
        # The tokens at the input's end that are guesses. It stays 0 unless `drafting.py` puts its steps around these.
        self.guesses = Scalar()
        if KEPT in graph.sizes:
            self.method.symbols[KEPT] = self.method.scalar_kernel("executorch_prim::add.Scalar", self.guesses, 1)

    def _is_rarely_read(self, node: Node) -> bool:
        """Such as an encoder's output: to copy it would cost each token more than a layer does."""
        held = {user.args[1].when for user in self.graph.nodes if user.op is ops.hold}
        return bool(self.users[node]) and all(user.when in held for user in self.users[node])

    @property
    def outputs(self) -> list[Value]:
        return [self.value(node) for node in self.graph.outputs]

    def value(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = self.method.constant(fold(node))
        if self.values[node].borrowed:  # XNNPACK reads a little past a tensor's end
            copy = Value(node.shape, node.dtype)
            return self.once((node, self._when), lambda: self.method.copy(self.values[node], copy))
        return self.values[node]

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What several nodes share, made for the first of them."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    @contextlib.contextmanager
    def only_when(self, conditions: Sequence[Condition]) -> Iterator[None]:
        """The steps added inside are jumped over unless all of `conditions` hold."""
        with contextlib.ExitStack() as branches:
            for condition in conditions:
                truth = self.method.scalar_kernel("aten::_local_scalar_dense", self.value(condition.predicate))
                branches.enter_context(self.method.only_if("eq", truth, condition.holds))
            self._when += tuple(conditions)
            yield
            self._when = self._when[: len(self._when) - len(conditions)]

    def state(self, state: State) -> Value:
        return self.once(state, lambda: Value(state.shape, state.dtype, persistent=True))

    def start(self, position: Node) -> sympy.Symbol:
        """START, read from the positions when it is first needed."""
        if START not in self.method.symbols:
            first = self.method.view(self.value(position), (1,))
            self.method.symbols[START] = self.method.scalar_kernel("aten::_local_scalar_dense", first)
        return START
