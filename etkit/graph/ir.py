"""The graph: a flat list of operator calls, with the weights named and not yet read. See docs/architecture.md."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from etkit.graph.dims import KEPT, Shape, Size
from etkit.graph.lazy import LazyWeight

# The three kinds of leaf. A weight's argument is a LazyWeight, a constant's a tensor.
INPUT, WEIGHT, CONSTANT = "input", "weight", "constant"

Op = str | Callable[..., Any]  # a kind of leaf, an ATen operator, or a function of `etkit.graph.ops`


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class State:
    """A tensor that outlives a call. What a call reads of it follows from the position alone."""

    name: str
    kind: Literal["static", "ring", "recurrent", "held"]
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Condition:
    """One branch of an `ops.cond`."""

    predicate: "Node"  # one bool
    holds: bool


@dataclass(eq=False, repr=False)
class Node:
    """One tensor, and the call that computes it."""

    op: Op
    args: tuple[Any, ...]
    shape: Shape
    dtype: torch.dtype
    kwargs: dict[str, Any] = field(default_factory=dict)
    module: str = ""  # the module that computes it, for rules and error messages
    fixed: bool = False  # the same in every call, so computed at export
    when: tuple[Condition, ...] = ()  # the branches that it lies in, outermost first; other calls skip it

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def types(self) -> tuple[TensorType, ...]:
        """Of each result of the call."""
        return (self.type,)

    def inputs(self) -> list["Node"]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Node)]

    def weights(self) -> list[LazyWeight]:
        """The checkpoint's tensors that a fixed node is computed from."""
        if self.op == WEIGHT:
            return [self.args[0]]
        return [weight for source in self.inputs() for weight in source.weights()]


@dataclass(eq=False, repr=False)
class Several(Node):
    """A call with several results. It has no shape of its own, and only `ops.pick` reads it."""

    results: tuple[TensorType, ...] = ()

    @property
    def types(self) -> tuple[TensorType, ...]:
        return self.results


@dataclass
class Graph:
    """One method of a bundle."""

    inputs: list[Node]
    nodes: list[Node]  # what a call computes, in order; fixed nodes are reached through their users
    outputs: list[Node]
    sizes: dict[Size, range]  # the dynamic sizes, and the values that each can take

    @property
    def bounds(self) -> dict[Size, int]:
        return {size: values[-1] for size, values in self.sizes.items()}

    @property
    def states(self) -> list[State]:
        return list(dict.fromkeys(arg for node in self.nodes for arg in node.args if isinstance(arg, State)))

    def size_axes(self) -> dict[Size, tuple[int, int]]:
        """Where a call tells each dynamic size: the number of an input, and its axis."""
        axes: dict[Size, tuple[int, int]] = {}
        for number, node in enumerate(self.inputs):
            for axis, dim in enumerate(node.shape):
                if dim in self.sizes:
                    axes.setdefault(dim, (number, axis))
        return axes

    def sizes_of(self, inputs: Sequence[torch.Tensor]) -> dict[Size, int]:
        told = {size: inputs[number].shape[axis] for size, (number, axis) in self.size_axes().items()}
        return {KEPT: 1} | told

    def head(self) -> Node:
        """The last linear layer, or else the first output."""
        layers = [node for node in self.nodes if node.op == torch.ops.aten.linear.default]
        return layers[-1] if layers else self.outputs[0]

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
            if source not in self.outputs:
                uses[user].append(source)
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
            live.update(node.inputs(), (part.predicate for part in node.when))
    return [node for node in nodes if node in live and not node.fixed and node.op != INPUT]
