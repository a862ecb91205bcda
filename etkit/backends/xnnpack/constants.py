"""The constant methods from which the stock runners read a model's limits."""

import json
from collections.abc import Mapping
from typing import Any

from etkit.backends.xnnpack.plan import Constants
from etkit.graph.ir import Graph, Node
from etkit.pte.schema import Json
from etkit.spec.manifest import Manifest


def constant_methods(manifest: Manifest, graphs: Mapping[str, Graph], tokenizer: Any) -> dict[str, Constants]:
    if not (manifest.speech or manifest.embedding):
        return _for_llm_runners(manifest, tokenizer)
    schema = {name: _signature(graph) for name, graph in graphs.items() if graph.sizes}
    methods: dict[str, Constants] = {"get_model_schema": [json.dumps(schema)]}
    if manifest.speech:
        methods["get_eos_ids"] = list(manifest.stop_tokens)
        methods["decoder_start_token_id"] = [manifest.speech.start_token]
    return methods


def _signature(graph: Graph) -> Json:
    """A method with dynamic sizes, in the form by which React Native ExecuTorch checks a model and its calls."""

    def dimension(dim: Any) -> Json:
        if dim not in graph.sizes:
            return {"kind": "constant", "value": dim}
        return {"kind": "range", "range": {"min": graph.sizes[dim][0], "max": graph.sizes[dim][-1], "step": 1}}

    def tensor(node: Node) -> Json:
        return {
            "kind": "Tensor",
            "dtype": str(node.dtype).removeprefix("torch."),
            "shape": [*map(dimension, node.shape)],
        }

    constraints = []
    for size in graph.sizes:
        places = [
            {"paramSide": "input", "tensorIdx": number, "dimIdx": node.shape.index(size)}
            for number, node in enumerate(graph.inputs)
            if size in node.shape
        ]
        if len(places) > 1:
            constraints.append({"kind": "equality", "dims": places})
    inputs, outputs = [*map(tensor, graph.inputs)], [*map(tensor, graph.outputs)]
    return {"inputs": inputs, "outputs": outputs, "runtimeConstraints": constraints}


def _for_llm_runners(manifest: Manifest, tokenizer: Any) -> dict[str, Constants]:
    stops = list(manifest.stop_tokens) or [-1]  # no token at all, where the runner would guess one
    methods: dict[str, Constants] = {
        "get_max_seq_len": [manifest.limits.max_input_length],
        "get_max_context_len": [manifest.limits.stock_context],
        "enable_dynamic_shape": [True],
        "use_kv_cache": [True],
        "get_eos_ids": stops,
        # These are what optimum-executorch's classes read.
        "get_eos_id": stops,
        "get_bos_id": [-1 if tokenizer.bos_token_id is None else tokenizer.bos_token_id],
        "get_vocab_size": [max(manifest.vocab_size, len(tokenizer))],
    }
    if manifest.drafting.most_tokens:
        methods["get_max_draft_len"] = [manifest.drafting.most_tokens]
    for medium in manifest.media:
        modality = medium.method.removesuffix("_encoder")
        methods.setdefault("modality", [modality])
        methods[f"{modality}_token_id"] = [medium.placeholder_id]
    return methods
