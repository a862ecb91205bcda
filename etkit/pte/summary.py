"""What is in a .pte, whoever wrote it, and what would stop the stock runners from using it."""

import collections
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from etkit.pte.file import read_program
from etkit.pte.schema import SCALAR_TYPES, XNNPACK_BACKEND, Json, portable_kernels

_DTYPES = {name: dtype for dtype, (name, _) in SCALAR_TYPES.items()}
# The libraries of the stock apps, by the namespace of the operators that they hold.
_LIBRARIES = {
    "aten": "kernels_optimized",
    "dim_order_ops": "kernels_optimized",
    "llama": "kernels_llm",
    "quantized_decomposed": "kernels_quantized",
}
_OPTIMIZED_ONLY = {"linear.out", "_fft_c2r.out", "_fft_r2c.out"}
_BUILT_IN = {"aten::_local_scalar_dense", "aten::sym_numel", "aten::sym_size.int"}


class TensorSummary(TypedDict):
    dtype: str
    shape: list[int]  # its bounds, if it is dynamic
    dynamic: bool


ValueSummary = TensorSummary | int | float | bool | str | list[int] | None


@dataclass
class MethodSummary:
    inputs: list[ValueSummary]
    outputs: list[ValueSummary]
    delegate_calls: int
    kernel_calls: dict[str, int]  # operators outside the delegate
    planned_bytes: int
    cache_bytes: int  # the part of `planned_bytes` that outlives a call


@dataclass
class Summary:
    methods: dict[str, MethodSummary]
    constants: dict[str, ValueSummary | list[ValueSummary]]
    bytes: dict[str, int]
    delegated_bytes: int  # once loaded: a table that the file holds once is then also there as a packed head
    backends: list[str]
    operators: list[str]
    libraries: list[str]
    problems: list[str]


def summarize(path: Path) -> Summary:
    program = read_program(path)
    plans = program["execution_plan"]
    is_constant = {plan["name"]: not plan.get("inputs") and not plan["chains"][0].get("instructions") for plan in plans}
    methods = {plan["name"]: _method(plan) for plan in plans if not is_constant[plan["name"]]}
    results = {plan["name"]: _values(plan, "outputs") for plan in plans if is_constant[plan["name"]]}
    operators = sorted({name for method in methods.values() for name in method.kernel_calls})
    backends = sorted({delegate["id"] for plan in plans for delegate in plan.get("delegates", [])})
    libraries = {_LIBRARIES.get(name.split("::")[0]) for name in operators}
    if XNNPACK_BACKEND in backends:
        libraries.add("backend_xnnpack")
    parts, delegated = _bytes(program, path.stat().st_size)
    summary = Summary(
        methods=methods,
        constants={name: values[0] if len(values) == 1 else values for name, values in results.items()},
        bytes=parts,
        delegated_bytes=delegated,
        backends=backends,
        operators=operators,
        libraries=["executorch", "executorch_llm", *sorted(filter(None, libraries))],
        problems=[],
    )
    summary.problems = _missing_code(summary) + _contract_problems(summary)
    return summary


def _values(plan: Json, side: str) -> list[ValueSummary]:
    return [_value(plan["values"][index]) for index in plan.get(side, [])]


def _value(value: Json) -> ValueSummary:
    fields = value.get("val", {})
    if value["val_type"] == "Tensor":
        dtype = str(_DTYPES.get(fields["scalar_type"], fields["scalar_type"])).removeprefix("torch.")
        return {"dtype": dtype, "shape": fields.get("sizes", []), "dynamic": fields["shape_dynamism"] != "STATIC"}
    return next(iter(fields.values()), None)


def _method(plan: Json) -> MethodSummary:
    instructions = [instruction for chain in plan["chains"] for instruction in chain.get("instructions", [])]
    names = [".".join(filter(None, (op["name"], op.get("overload")))) for op in plan.get("operators", [])]
    kernels = [step["instr_args"] for step in instructions if step["instr_args_type"] == "KernelCall"]
    calls = [(names[kernel["op_index"]], kernel["args"]) for kernel in kernels]
    return MethodSummary(
        inputs=_values(plan, "inputs"),
        outputs=_values(plan, "outputs"),
        delegate_calls=sum(instruction["instr_args_type"] == "DelegateCall" for instruction in instructions),
        kernel_calls=dict(collections.Counter(name for name, _ in calls).most_common()),
        planned_bytes=sum(plan.get("non_const_buffer_sizes", [])[1:]),
        cache_bytes=sum(
            math.prod(cache["sizes"]) * _DTYPES[cache["scalar_type"]].itemsize for cache in _caches(plan, calls)
        ),
    )


def _caches(plan: Json, calls: list[tuple[str, list[int]]]) -> list[Json]:
    """What cache operators write, and recurrent states. etkit keeps both in an arena of their own, the last."""
    last_arena = len(plan.get("non_const_buffer_sizes", [])) - 1
    written = {args[1] for name, args in calls if name.startswith("llama::update_cache")}
    written |= {args[-1] for name, args in calls if name == "aten::zeros.out" and last_arena > 1}
    tensors = [plan["values"][index]["val"] for index in written]
    return [tensor for tensor in tensors if tensor.get("allocation_info", {}).get("memory_id") in (last_arena, None)]


def _bytes(program: Json, total: int) -> tuple[dict[str, int], int]:
    segments = program.get("segments", [])
    constants = {"offset": 0, "size": 0}
    if segments and program.get("constant_segment", {}).get("offsets"):
        constants = segments[program["constant_segment"]["segment_index"]]
    indices = {entry["segment_index"] for entry in program.get("named_data", [])}
    named = [segments[index] for index in indices]
    apart = [segment for segment in named if not 0 <= segment["offset"] - constants["offset"] < constants["size"]]
    parts = {"delegated weights": sum(segment["size"] for segment in apart), "tables and constants": constants["size"]}
    parts["program and delegate graphs"] = total - sum(parts.values())
    return parts, sum(segment["size"] for segment in named)


def _missing_code(summary: Summary) -> list[str]:
    def is_stock(name: str) -> bool:
        namespace, _, operator = name.partition("::")
        if namespace == "aten":
            return name in _BUILT_IN or operator in portable_kernels() or operator in _OPTIMIZED_ONLY
        return namespace == "executorch_prim" or namespace in _LIBRARIES

    problems = [f"The stock apps have no kernel for {name}." for name in summary.operators if not is_stock(name)]
    return problems + [
        f"It needs the backend {name}, and not only XNNPACK." for name in summary.backends if name != XNNPACK_BACKEND
    ]


def _contract_problems(summary: Summary) -> list[str]:
    methods, constants = summary.methods, summary.constants
    if methods.keys() & {"encoder", "encode"}:
        return _speech_problems(summary)
    decoder = methods.get("text_decoder") or methods.get("forward")
    if decoder and [len(_shape(value)) for value in decoder.inputs] == [2, 2] and "get_max_seq_len" not in constants:
        return _schema_problems(summary)  # ids and a mask: an embedder
    if decoder is None or len(decoder.inputs) != 2:
        return ["It has no `forward` or `text_decoder` of two inputs, so it is not for the LLM runners."]
    problems = []
    if "get_max_seq_len" not in constants:
        problems.append("`get_max_seq_len` is missing: the runner can't be created.")
    if "get_eos_ids" not in constants:
        problems.append("`get_eos_ids` is missing: the runner guesses a stop token, and may run past a turn's end.")
    elif isinstance(constants["get_eos_ids"], dict):
        problems.append("`get_eos_ids` returns a tensor, where the runner needs scalars.")
    if not constants.get("enable_dynamic_shape"):
        problems.append("`enable_dynamic_shape` is not set: the prompt is read a token at a time.")
    if len(decoder.outputs) != 1:
        problems.append("The decoder has more than one output: the runner aborts.")
    if "text_decoder" in methods and "token_embedding" not in methods:
        problems.append("`token_embedding` is missing.")
    if "text_decoder" in methods and not methods.keys() & {"vision_encoder", "audio_encoder"}:
        problems.append("It has no encoder, which the multimodal runner needs in the same file.")
    tokens, logits = _shape(decoder.inputs[0]), _shape(decoder.outputs[0])
    advertised = constants.get("get_max_seq_len") if constants.get("enable_dynamic_shape") else None
    if len(tokens) > 1 and isinstance(advertised, int) and tokens[1] < advertised:
        problems.append(f"It advertises {advertised} tokens a call, and takes {tokens[1]}.")
    if len(logits) == 2 and logits[0] > 1:
        problems.append("Its logits are [S, V], of which the runner samples the first row.")
    return problems


def _speech_problems(summary: Summary) -> list[str]:
    methods, problems = summary.methods, []
    for encoder, decoder in {"encoder": "text_decoder", "encode": "decode"}.items():
        if encoder in methods and (decoder not in methods or len(methods[decoder].inputs) != 3):
            problems.append(f"It has `{encoder}`, and no `{decoder}` of three inputs.")
    if "encoder" in methods and "get_eos_ids" not in summary.constants:
        problems.append("`get_eos_ids` is missing: the speech runner guesses a stop token.")
    return problems + (_schema_problems(summary) if "encode" in methods else [])


def _schema_problems(summary: Summary) -> list[str]:
    if isinstance(summary.constants.get("get_model_schema"), str):
        return []
    return ["`get_model_schema` is missing: React Native takes no dynamic size without it."]


def _shape(value: ValueSummary) -> list[int]:
    return value["shape"] if isinstance(value, dict) else []
