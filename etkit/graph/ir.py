"""The graph: a flat list of operator calls, with the weights named and not yet read."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from etkit.graph.dims import Shape

# The three kinds of leaf. A weight's argument is a LazyWeight, a constant's a tensor.
INPUT, WEIGHT, CONSTANT = "input", "weight", "constant"


@dataclass(frozen=True)
class State:
    """A tensor that outlives a call. What a call reads of it follows from the position alone."""

    name: str
    kind: Literal["static", "ring", "recurrent"]
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False, repr=False)
class Node:
    """One tensor. `op` is a leaf's kind, an ATen operator, or a function of `etkit.graph.ops`."""

    op: Any
    args: tuple[Any, ...]
    shape: Shape
    dtype: torch.dtype
    kwargs: dict[str, Any] = field(default_factory=dict)
    module: str = ""  # the module that computes it, for rules and error messages
    fixed: bool = False  # the same in every call, so computed at export

    def inputs(self) -> list["Node"]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Node)]

    def weights(self) -> list[Any]:
        """The checkpoint's tensors that a fixed node is computed from."""
        return [self.args[0]] if self.op == WEIGHT else [w for node in self.inputs() for w in node.weights()]


@dataclass
class Graph:
    """One method of a bundle."""

    inputs: list[Node]
    nodes: list[Node]  # what a call computes, in order; fixed nodes are reached through their users
    output: Node
    max_length: int

    @property
    def states(self) -> list[State]:
        return list(dict.fromkeys(arg for node in self.nodes for arg in node.args if isinstance(arg, State)))

    def head(self) -> Node:
        """The last linear layer, or else the output."""
        return next((node for node in reversed(self.nodes) if node.op == torch.ops.aten.linear.default), self.output)

    def users(self) -> dict[Node, list[Node]]:
        users = collections.defaultdict(list)
        for node in self.nodes:
            for source in node.inputs():
                users[source].append(node)
        return users

    def last_uses(self) -> dict[Node, list[Node]]:
        """For each node, the inputs that no later node needs."""
        uses: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        last_users = {source: node for node in self.nodes for source in node.inputs()}
        for source, user in last_users.items():
            uses[user] += [] if source is self.output else [source]
        return uses


def leaves(tree: Any) -> Iterator[Any]:
    """The values in nested arguments."""
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested arguments, with `function` applied to each value."""
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return tuple(mapped(function, item) for item in tree)
    return function(tree)


def needed(nodes: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
    """Those of `nodes` that a call has to compute to get `roots`."""
    live = set(roots)
    for node in reversed(nodes):
        if node in live and not node.fixed:
            live.update(node.inputs())
    return [node for node in nodes if node in live and not node.fixed and node.op != INPUT]
