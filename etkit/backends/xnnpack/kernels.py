"""Call an ATen operator's stock kernel, for the little that XNNPACK doesn't do."""

import functools
from typing import Any

import torch

from etkit.backends.xnnpack.lowering import Lowering
from etkit.backends.xnnpack.method import OptionalTensors, Value
from etkit.errors import NEEDS_FAMILY, UnsupportedError
from etkit.graph import dims
from etkit.graph.ir import Node, Several, mapped
from etkit.pte.schema import portable_kernels


def call(lowering: Lowering, node: Node) -> list[Value]:
    """A value for each of the node's results."""
    op: Any = node.op
    kernel = _out_variant(op)
    if kernel is None:
        cause = f"ExecuTorch's stock runtime has no kernel for {op}"
        raise UnsupportedError(f"Can't export {node.module or 'the model'}: {cause}.", NEEDS_FAMILY)
    names = [parameter.name for parameter in op._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    args = [_argument(lowering, node, parameter, given) for parameter in kernel.arguments if not parameter.is_out]
    results = [Value(result.shape, result.dtype) for result in node.types]
    out = results if isinstance(node, Several) else results[0]
    lowering.method.kernel(f"{kernel.name}.{kernel.overload_name}", *args, out=out)
    return results


def _argument(lowering: Lowering, node: Node, parameter: Any, given: dict[str, Any]) -> Any:
    arg = given.get(parameter.name, parameter.default_value)
    kind = str(parameter.type)
    if kind == "Tensor" and not isinstance(arg, Node):  # a number in a tensor's place
        dtype = torch.result_type(torch.empty(1, dtype=node.inputs()[0].dtype), 1 if dims.is_dynamic(arg) else arg)
        if dims.is_dynamic(arg):
            return lowering.method.kernel("aten::scalar_tensor.out", arg, out=Value((), dtype))
        return lowering.method.constant(torch.tensor(arg, dtype=dtype))
    if kind == "float" and isinstance(arg, int):
        return float(arg)
    lowered = mapped(lambda item: lowering.value(item) if isinstance(item, Node) else item, arg)
    return OptionalTensors(lowered) if kind == "List[Optional[Tensor]]" else lowered


@functools.cache
def _out_variant(op: Any) -> Any:
    """The schema of the stock kernel that computes `op` into a given tensor, if there is one."""
    name = op._schema.name.removeprefix("aten::") + ("_copy" if op.is_view else "")
    packet = getattr(torch.ops.aten, name, None)

    def positional(schema: Any) -> list[tuple[str, str]]:
        return [(parameter.name, str(parameter.type)) for parameter in schema.arguments if not parameter.kwarg_only]

    for overload in packet.overloads() if packet and op.namespace == "aten" else ():
        schema = getattr(packet, overload)._schema
        if f"{name}.{overload}" in portable_kernels() and positional(schema) == positional(op._schema):
            return schema
    return None
