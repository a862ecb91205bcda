"""Cut a finished method into shorter ones that run one after another, each with only its own weights."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from etkit.backends.xnnpack.method import RESIZE, Delegate, Jump, Kernel, Method, Scalar, Step, Value
from etkit.graph.dims import ROUTED
from etkit.graph.ir import leaves


@dataclass
class Excerpt:
    method: Method  # its inputs are the whole method's, or results of earlier excerpts
    results: list[Value]


def excerpts(method: Method, wanted: Collection[Value], cost: Callable[[Value], float]) -> list[Excerpt]:
    """Together their results include `wanted`, and those of one cost about 1."""
    steps = [part for step in method.steps for part in _split(step)]
    starts = list(itertools.accumulate((len(_split(step)) for step in method.steps), initial=0))
    steps = [Jump(step.condition, starts[step.target]) if isinstance(step, Jump) else step for step in steps]
    uses = [(value, index) for index, step in enumerate(steps) for value in _values(step)]
    last_use = {used: index for value, index in uses for used in (value, value.root)}
    cuts, spent = [0], 0.0
    for index, can_cut in enumerate(_possible_cuts(steps)):
        if spent >= 1 and can_cut:
            cuts.append(index)
            spent = 0
        spent += sum(cost(value) for value in _values(steps[index]) if value in wanted and last_use[value] == index)
    parts: list[Excerpt] = []
    conditional = _conditional(steps)
    makers: dict[Value, Excerpt | None] = dict.fromkeys(method.inputs)
    for start, stop in itertools.pairwise([*cuts, len(steps)]):
        results = [value for value in wanted if start <= last_use[value] < stop]
        own = _with_their_sizes(steps, start, stop, conditional, results)
        roots = dict.fromkeys(value.root for step in own for value in _values(step) if not value.root.constant)
        inputs = [root for root in roots if root in makers]
        for root in inputs:
            maker = makers[root]
            if maker and root not in maker.results:
                maker.results.append(root)
        parts.append(Excerpt(dataclasses.replace(method, inputs=inputs, steps=own), results))
        makers |= {root: parts[-1] for root in roots if root not in makers}
    return parts


def _split(step: Step) -> list[Step]:
    """An encoder is one delegate. It can be cut wherever a quantized product starts."""
    if not isinstance(step, Delegate):
        return [step]
    starts = [index for index, node in enumerate(step.nodes) if index and node.output.packed]
    return [Delegate(step.nodes[a:b]) for a, b in itertools.pairwise([0, *starts, len(step.nodes)])]


def _values(step: Step) -> list[Value]:
    if isinstance(step, Delegate):
        used = (value for node in step.nodes for value in (*node.inputs.values(), node.output))
        return [value for value in dict.fromkeys(used) if not value.packed]
    return [] if isinstance(step, Jump) else [arg for arg in leaves(step.args) if isinstance(arg, Value)]


def _scalars(step: Step) -> set[Scalar]:
    if isinstance(step, Delegate):
        return set()
    return {arg for arg in leaves(step.condition if isinstance(step, Jump) else step.args) if isinstance(arg, Scalar)}


def _conditional(steps: Sequence[Step]) -> set[int]:
    return {inner for at, step in enumerate(steps) if isinstance(step, Jump) for inner in range(at + 1, step.target)}


def _possible_cuts(steps: Sequence[Step]) -> list[bool]:
    """Before a quantized product, unless a jump or a state's uses lie on both sides."""
    spans: dict[Value, list[int]] = {}
    for index, step in enumerate(steps):
        for value in _values(step):
            if value.root.persistent:
                spans.setdefault(value.root, []).append(index)
    barred = _conditional(steps) | {index for uses in spans.values() for index in range(uses[0] + 1, uses[-1] + 1)}
    return [_is_quantized_product(step) and index not in barred for index, step in enumerate(steps)]


def _is_quantized_product(step: Step) -> bool:
    return isinstance(step, Delegate) and any(node.output.packed for node in step.nodes)


def _with_their_sizes(
    steps: Sequence[Step], start: int, stop: int, conditional: set[int], results: Sequence[Value]
) -> list[Step]:
    """Steps `start` to `stop`, after the earlier ones that compute their scalars or give their views a shape."""
    needed: set[Value | Scalar] = set()
    for step in steps[start:stop]:
        needed |= _scalars(step) | {value for value in _values(step) if value.base}
    before: list[Step] = []
    for index in reversed(range(start)):
        step = steps[index]
        if index in conditional or not isinstance(step, Kernel):
            continue
        if (step.name == RESIZE or isinstance(step.args[-1], Scalar)) and step.args[-1] in needed:
            before.insert(0, step)
            needed |= _scalars(step)
    for value in results:  # an expert that doesn't run would hand out its largest shape
        if value.shape[:1] == (ROUTED,):
            before.append(Kernel(RESIZE, [[1, *value.shape[1:]], None, value, value]))
    shift = len(before) - start
    own = (Jump(step.condition, step.target + shift) if isinstance(step, Jump) else step for step in steps[start:stop])
    return [*before, *own]
