"""Turn a finished method into ExecuTorch's execution plan."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etkit.backends.xnnpack import delegate, memory
from etkit.backends.xnnpack.method import Delegate, Jump, Kernel, Method, OptionalTensors, Scalar, Step, Value, XnnNode
from etkit.graph import dims
from etkit.graph.ir import leaves
from etkit.pte.schema import SCALAR_TYPES, XNNPACK_BACKEND, Json

Constants = Sequence[int | bool | str]


@dataclass
class _LiveStep:
    step: Step
    inputs: list[Value]
    outputs: list[Value]  # those that a delegate has to hand out


def execution_plan(name: str, method: Method, results: Sequence[Value], store: Callable[[bytes], int]) -> Json:
    """`store` puts a delegate's graph into the file, and returns the index of its segment."""
    method.flush()
    steps = _live_steps(method, results)
    lifetimes = _lifetimes(method, steps, results)
    # States get an arena of their own: some hosts, such as executorch.runtime, let a file's methods share each arena.
    arenas: dict[tuple[bool, bool], dict[Value, memory.Lifetime]] = {(False, False): {}}
    for value, life in lifetimes.items():
        arenas.setdefault((value.persistent, value.persistent and not value.for_drafts), {})[value] = life
    arenas.setdefault((True, True), {})  # the model's states come last
    places: dict[Value, tuple[int, int]] = {}
    sizes = [0]
    for arena in sorted(arenas):
        offsets, size = memory.place(arenas[arena])
        places |= {value: (len(sizes), offset) for value, offset in offsets.items()}
        sizes.append(size)
    table = _ValueTable(method.bounds, places)
    operators: dict[str, int] = {}
    graphs: dict[str, int] = {}  # equal delegates, such as every layer's attention, are loaded once
    instructions = []
    for live in steps:
        step, inputs, outputs = live.step, live.inputs, live.outputs
        if isinstance(step, Kernel):
            index = operators.setdefault(step.name, len(operators))
            kind, call = "KernelCall", {"op_index": index, "args": [*map(table.index, step.args)]}
        elif isinstance(step, Delegate):
            graph = delegate.describe(step.nodes, inputs, outputs)
            index = graphs.setdefault(json.dumps(graph), len(graphs))
            kind, call = "DelegateCall", {"delegate_index": index, "args": [*map(table.index, [*inputs, *outputs])]}
        else:
            kind = "JumpFalseCall"
            call = {"cond_value_index": table.index(step.condition), "destination_instruction": step.target}
        instructions.append({"instr_args_type": kind, "instr_args": call})
    segments = [store(blob) for blob in delegate.serialize([*map(json.loads, graphs)])]
    plan = _plan(name, table, [*map(table.index, method.inputs)], [*map(table.index, results)], instructions)
    return plan | {
        "operators": [_operator(full_name) for full_name in operators],
        "delegates": [
            {"id": XNNPACK_BACKEND, "processed": {"location": "SEGMENT", "index": index}, "compile_specs": []}
            for index in segments
        ],
        "non_const_buffer_sizes": sizes,
    }


def _operator(full_name: str) -> Json:
    name, _, overload = full_name.partition(".")
    return {"name": name, "overload": overload}


def constant_plan(name: str, results: Constants) -> Json:
    """A method that only returns `results`: the form in which runners read a model's limits."""
    table = _ValueTable({}, {})
    return _plan(name, table, [], [*map(table.index, results)], [])


def _plan(name: str, table: "_ValueTable", inputs: list[int], outputs: list[int], instructions: list[Json]) -> Json:
    return {
        "name": name,
        "container_meta_type": {"encoded_inp_str": "", "encoded_out_str": ""},
        "values": table.values,
        "inputs": inputs,
        "outputs": outputs,
        "chains": [{"inputs": [], "outputs": [], "instructions": instructions}],
        "operators": [],
        "delegates": [],
        "non_const_buffer_sizes": [0],
    }


def _live_steps(method: Method, results: Sequence[Value]) -> list[_LiveStep]:
    steps = []
    wanted = {result.root for result in results}
    for step in reversed(method.steps):
        inputs, outputs = [], []
        if isinstance(step, Delegate):
            step = Delegate(_live_nodes(step.nodes, wanted))
            made = dict.fromkeys(node.output for node in step.nodes)
            used = dict.fromkeys(value for node in step.nodes for value in node.inputs.values())
            inputs = [value for value in used if value not in made and not value.packed]
            outputs = [value for value in made if value.root in wanted]
        elif not isinstance(step, Jump):
            inputs = [arg for arg in leaves(step.args) if isinstance(arg, Value)]
        wanted.update(value.root for value in inputs)
        steps.append(_LiveStep(step, inputs, outputs))
    return steps[::-1]


def _live_nodes(nodes: Sequence[XnnNode], wanted: set[Value]) -> list[XnnNode]:
    """Without those that a rule for a later node made unnecessary."""
    live: list[XnnNode] = []
    used: set[Value] = set()
    for node in reversed(nodes):
        if node.output in used or node.output.root in wanted:
            live.append(node)
            used.update(node.inputs.values())
    return live[::-1]


def _lifetimes(method: Method, steps: Sequence[_LiveStep], results: Sequence[Value]) -> dict[Value, memory.Lifetime]:
    lifetimes: dict[Value, memory.Lifetime] = {}
    moments = [method.inputs, *([*live.inputs, *live.outputs] for live in steps), results]
    for moment, values in enumerate(moments):
        for root in (value.root for value in values if not (value.root.constant or value.root.borrowed)):
            if root not in lifetimes:
                size = dims.elements(root.shape, method.bounds) * root.dtype.itemsize
                lifetimes[root] = memory.Lifetime(size, 0 if root.persistent else moment, moment)
            lifetimes[root].last = len(moments) if root.persistent else moment
    for last, live in enumerate(steps, 1):
        if isinstance(live.step, Jump) and live.step.target < last:
            _keep_through_loop(lifetimes.values(), live.step.target + 1, last)
    return lifetimes


def _keep_through_loop(lifetimes: Iterable[memory.Lifetime], first: int, last: int) -> None:
    """What enters or leaves a loop has to outlast each of its rounds."""
    for life in lifetimes:
        if life.first < first <= life.last or life.first <= last < life.last:
            life.first, life.last = min(life.first, first), max(life.last, last)


class _ValueTable:
    def __init__(self, bounds: dict[Any, int], places: dict[Value, tuple[int, int]]) -> None:
        self.values: list[Json] = []
        self._bounds, self._places = bounds, places  # an arena, and an offset in it
        self._indices: dict[Any, int] = {}

    def index(self, arg: Any) -> int:
        key = (type(arg), tuple(map(self.index, arg)) if isinstance(arg, list | tuple) else arg)
        if key not in self._indices:
            kind, fields = self._entry(arg)
            self._indices[key] = len(self.values)
            self.values.append({"val_type": kind, "val": fields})
        return self._indices[key]

    def _entry(self, arg: Any) -> tuple[str, Json]:
        match arg:
            case Value():
                return "Tensor", self._tensor(arg)
            case None | torch.memory_format():
                return "Null", {}
            case bool():
                return "Bool", {"bool_val": arg}
            case int() | Scalar():
                return "Int", {"int_val": arg if isinstance(arg, int) else 0}
            case torch.dtype():
                return "Int", {"int_val": SCALAR_TYPES[arg][1]}
            case float():
                return "Double", {"double_val": arg if math.isfinite(arg) else str(arg)}
            case str():
                return "String", {"string_val": arg}
        if not any(isinstance(item, Value) for item in arg):
            return "IntList", {"items": [*map(self.index, arg)]}
        items = [-1 if item is None else self.index(item) for item in arg]
        return "OptionalTensorList" if isinstance(arg, OptionalTensors) else "TensorList", {"items": items}

    def _tensor(self, value: Value) -> Json:
        tensor = {
            "scalar_type": SCALAR_TYPES[value.dtype][0],
            "sizes": dims.evaluate_shape(value.shape, self._bounds),
            "dim_order": list(range(len(value.shape))),
            "shape_dynamism": "DYNAMIC_BOUND" if any(map(dims.is_dynamic, value.shape)) else "STATIC",
        }
        if value.root.constant:
            return tensor | {"data_buffer_idx": value.root.constant}
        if value.borrowed:
            return tensor
        arena, offset = self._places[value.root]
        high, low = divmod(offset + value.offset, 2**32)
        return tensor | {"allocation_info": {"memory_id": arena, "memory_offset_low": low, "memory_offset_high": high}}
