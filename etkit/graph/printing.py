"""A graph as text, a line for each node."""

from typing import Any

from etkit.graph.ir import CONSTANT, WEIGHT, Graph, Node, Op, State, TensorType


def printed(graph: Graph) -> str:
    names = {node: f"%{number}" for number, node in enumerate([*graph.inputs, *graph.nodes])}

    def spelt(arg: Any) -> str:
        if isinstance(arg, tuple):
            return f"[{', '.join(map(spelt, arg))}]"
        if isinstance(arg, State):
            return arg.name
        if not isinstance(arg, Node):
            return str(arg)
        if arg.op == WEIGHT:
            return f"${arg.args[0].key}"
        if arg.op == CONSTANT:
            return f"constant {_type(arg.type)}"
        return names.get(arg) or call(arg)  # a fixed node stands where it is used

    def call(node: Node) -> str:
        options = [f"{name}={spelt(value)}" for name, value in node.kwargs.items()]
        return f"{_name(node.op)}({', '.join([*map(spelt, node.args), *options])})"

    lines = [f"size {size} from {values[0]} to {values[-1]}" for size, values in graph.sizes.items()]
    lines += [f"{names[node]}: {_type(node.type)} = input" for node in graph.inputs]
    for node in graph.nodes:
        guards = [f"{'if' if part.holds else 'unless'} {names[part.predicate]}: " for part in node.when]
        lines.append(f"{''.join(guards)}{names[node]}: {', '.join(map(_type, node.types))} = {call(node)}")
    return "\n".join([*lines, f"return {', '.join(map(spelt, graph.outputs))}"])


def _type(tensor: TensorType) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, tensor.shape))}]"


def _name(op: Op) -> str:
    return op if isinstance(op, str) else op.__name__.partition(".")[0]
