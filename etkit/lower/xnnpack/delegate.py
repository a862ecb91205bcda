"""Write a run of XNNPACK nodes as the graph that ExecuTorch's XNNPACK backend loads."""

import struct
from collections.abc import Mapping, Sequence

import sympy
import torch

from etkit.graph import dims
from etkit.lower.xnnpack.method import Value, XnnNode
from etkit.lower.xnnpack.nodes import NO_VALUE
from etkit.pte import schema
from etkit.pte.schema import Json

_EXTERNAL_INPUT, _EXTERNAL_OUTPUT = 1, 2
_DATATYPES = {torch.float32: "fp32", torch.float16: "fp16"}
_HEADER = struct.Struct("<4x4sHIIIQ2x")  # magic, its own size, offset and size of the graph and of inline data
_HEADER_FIELDS_SIZE = 30


def describe(
    nodes: Sequence[XnnNode], inputs: Sequence[Value], outputs: Sequence[Value], sizes: Mapping[sympy.Symbol, int]
) -> Json:
    """The graph of a delegate that is called with `inputs`, then `outputs`.

    `sizes` should be small: XNNPACK grows its workspace as needed, but never below the shapes declared here.
    """
    inner = (value for node in nodes for value in (*node.inputs.values(), node.output))
    ids = {value: index for index, value in enumerate(dict.fromkeys([*inputs, *outputs, *inner]))}
    externals = len(inputs) + len(outputs)
    data: list[Json] = [{"offset": 0, "size": 0}]  # index 0 means "no data"

    def data_index(named: tuple[str, int] | None) -> int:
        if named is None:
            return 0
        data.append({"offset": 2**64 - 1, "size": named[1], "named_key": named[0]})
        return len(data) - 1

    def value_entry(value: Value, index: int) -> Json:
        packed = value.packed or {"datatype": _DATATYPES[value.dtype]}
        tensor = {
            "datatype": f"xnn_datatype_{packed['datatype']}",
            "num_dims": len(value.shape),
            "dims": [dims.evaluate(dim, sizes) for dim in value.shape],
            "constant_buffer_idx": data_index(packed.get("data")),
            "external_id": index if index < externals else NO_VALUE,
            "flags": _EXTERNAL_INPUT if index < len(inputs) else _EXTERNAL_OUTPUT if index < externals else 0,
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


def serialize(graphs: Sequence[Json]) -> list[bytes]:
    blobs = []
    for graph in schema.encode(schema.XNNPACK_GRAPH, graphs):
        padded = graph + bytes(-len(graph) % 16)
        header = _HEADER.pack(b"XH00", _HEADER_FIELDS_SIZE, _HEADER.size, len(graph), _HEADER.size + len(padded), 0)
        blobs.append(header + padded)
    return blobs
