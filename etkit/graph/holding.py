"""Compute once what a sequence of calls would compute each time, such as cross-attention's keys and values."""

from typing import Any

import torch

from etkit.graph import ops
from etkit.graph.build import Builder
from etkit.graph.ir import Condition, Graph, Node, State

aten: Any = torch.ops.aten


def hold_from_first_call(graph: Graph, source: Node, position: Node) -> None:
    """Rewrite `graph` in place: what follows from the input `source` alone is computed at position 0, and held."""
    build, derived = Builder(), {source}
    renewed: dict[Node, Node] = {}
    held: dict[Node, Node] = {}
    is_first = build.add(aten.eq.Scalar, (position, 0), position.shape, torch.bool)

    def as_it_is(arg: Any) -> Any:
        return renewed.get(arg, arg) if isinstance(arg, Node) else arg

    def from_state(arg: Any) -> Any:
        if not isinstance(arg, Node) or arg not in derived:
            return as_it_is(arg)
        if arg not in held:
            state = State(f"held_{len(held)}", "held", arg.shape, arg.dtype)
            held[arg] = build.add(ops.hold, (state, as_it_is(arg), is_first), arg.shape, arg.dtype)
        return held[arg]

    def add_derived(node: Node) -> None:
        """Just before it is needed, so that its float32 form is short-lived."""
        if node in derived and node is not source and node not in renewed:
            for earlier in node.inputs():
                add_derived(earlier)
            build.module, build.when = node.module, (Condition(is_first, True),)
            renewed[node] = build.copy(node, as_it_is)

    for node in graph.nodes:
        assert not node.when
        if all(earlier in derived for earlier in node.inputs() if not earlier.fixed) and derived & {*node.inputs()}:
            derived.add(node)
            continue
        for earlier in node.inputs():
            add_derived(earlier)
        build.module, build.when = node.module, ()
        renewed[node] = build.copy(node, from_state)
    rewritten = build.graph(graph.inputs, [renewed[node] for node in graph.outputs], graph.sizes)
    graph.nodes, graph.outputs = rewritten.nodes, rewritten.outputs
