"""Write a run of XNNPACK nodes as the graph that ExecuTorch's XNNPACK backend loads."""

import struct
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from etkit.backends.xnnpack.method import Value, XnnNode
from etkit.backends.xnnpack.nodes import NO_VALUE
from etkit.graph import dims
from etkit.graph.dims import Dim
from etkit.pte import schema
from etkit.pte.schema import Json

_EXTERNAL_INPUT, _EXTERNAL_OUTPUT = 1, 2
_DATATYPES = {torch.float32: "fp32", torch.float16: "fp16"}
_HEADER = struct.Struct("<4x4sHIIIQ2x")  # magic, its own size, offset and size of the graph and of inline data
_HEADER_FIELDS_SIZE = 30


def describe(nodes: Sequence[XnnNode], inputs: Sequence[Value], outputs: Sequence[Value]) -> Json:
    """The graph of a delegate that is called with `inputs`, then `outputs`."""
    inner = (value for node in nodes for value in (*node.inputs.values(), node.output))
    ids = {value: index for index, value in enumerate(dict.fromkeys([*inputs, *outputs, *inner]))}
    sizes = _declared_sizes({dim for value in ids for dim in value.shape})
    externals = len(inputs) + len(outputs)
    data: list[Json] = [{"offset": 0, "size": 0}]  # index 0 means "no data"

    def data_index(named: tuple[str, int] | None) -> int:
        if named is None:
            return 0
        data.append({"offset": 2**64 - 1, "size": named[1], "named_key": named[0]})
        return len(data) - 1

    def flags(index: int) -> int:
        if index < len(inputs):
            return _EXTERNAL_INPUT
        return _EXTERNAL_OUTPUT if index < externals else 0

    def value_entry(value: Value, index: int) -> Json:
        packed = value.packed or {"datatype": _DATATYPES[value.dtype]}
        tensor = {
            "datatype": f"xnn_datatype_{packed['datatype']}",
            "num_dims": len(value.shape),
            "dims": dims.evaluate_shape(value.shape, sizes),
            "constant_buffer_idx": data_index(packed.get("data")),
            "external_id": index if index < externals else NO_VALUE,
            "flags": flags(index),
            "id_out": index,
        }
        if "quantization" not in packed:
            return {"xvalue_union_type": "XNNTensorValue", "xvalue_union": tensor}
        kind, options = packed["quantization"]
        if "scales" in packed:
            options = options | {"scale_buffer_idx": data_index(packed["scales"])}
        quantized = {"tensor_value": tensor, "quant_params_type": kind, "quant_params": options}
        return {"xvalue_union_type": "XNNQuantizedTensorValue", "xvalue_union": quantized}

    def node_entry(node: XnnNode) -> Json:
        fields = {name: ids[value] for name, value in node.inputs.items()} | {"output_id": ids[node.output]}
        return {"xnode_union_type": f"XNN{node.kind}", "xnode_union": fields | node.options}

    return {
        "version": "0",
        "xnodes": [node_entry(node) for node in nodes],
        "xvalues": [value_entry(value, index) for value, index in ids.items()],
        "num_externs": externals,
        "input_ids": list(range(len(inputs))),
        "output_ids": list(range(len(inputs), externals)),
        "constant_data": data,
    }


def _declared_sizes(all_dims: set[Dim]) -> dict[sympy.Symbol, int]:
    """Values for the symbols, to declare shapes with.

    They are small, as XNNPACK grows its workspace when needed but never shrinks it below what is declared. And they
    make no dynamic size 1 or equal to a static one, as it simplifies the graph by the shapes that it is told.
    """
    dynamic: set[Any] = set(filter(dims.is_dynamic, all_dims))
    symbols = sorted({symbol for dim in dynamic for symbol in dim.free_symbols}, key=str)

    def candidate(doublings: int) -> dict[sympy.Symbol, int]:
        return {symbol: 14 * 2**doublings - 1 + 6 * index for index, symbol in enumerate(symbols)}

    def clashes(sizes: dict[sympy.Symbol, int]) -> int:
        return sum(dims.evaluate(dim, sizes) in {0, 1, *all_dims} for dim in dynamic)

    return min(map(candidate, range(16)), key=clashes)


def serialize(graphs: Sequence[Json]) -> list[bytes]:
    blobs = []
    for graph in schema.encode(schema.XNNPACK_GRAPH, graphs):
        padded = graph + bytes(-len(graph) % 16)
        header = _HEADER.pack(b"XH00", _HEADER_FIELDS_SIZE, _HEADER.size, len(graph), _HEADER.size + len(padded), 0)
        blobs.append(header + padded)
    return blobs
