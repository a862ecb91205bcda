"""What a bundle tells the stock runners, and the apps around them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etkit.bundle.manifest import Device, Manifest
from etkit.bundle.pieces import prompt_pieces
from etkit.bundle.tokenizer import device_tokenizer
from etkit.graph import dims, ops
from etkit.graph.ir import Graph
from etkit.graph.methods import Methods
from etkit.pte.summary import summarize
from etkit.runtime.prompts import Prompter

OLDEST_RUNTIME = "1.5.0"


def constant_methods(manifest: Manifest, tokenizer: Any) -> dict[str, Sequence[int | bool | str]]:
    stops = list(manifest.stop_tokens) or [-1]  # no token at all, where the runner would guess one
    methods: dict[str, Sequence[int | bool | str]] = {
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
    if media := manifest.media:
        modality = media.method.removesuffix("_encoder")
        methods |= {"modality": [modality], f"{modality}_token_id": [media.placeholder_id]}
    return methods


def describe(folder: Path, manifest: Manifest, prompter: Prompter, methods: Methods) -> Device:
    summaries = [summarize(path) for path in sorted(folder.glob("*.pte"))]
    plans = [method for summary in summaries for method in summary.methods.values()]
    cache = sum(plan.cache_bytes for plan in plans)
    graphs = [*methods.decoder.values(), *methods.encoder.values()]
    pieces, examples = prompt_pieces(prompter)
    return Device(
        executorch=OLDEST_RUNTIME,
        operators=sorted({name for summary in summaries for name in summary.operators}),
        libraries=list(dict.fromkeys(name for summary in summaries for name in summary.libraries)),
        memory={
            "weights": sum(summary.delegated_bytes + summary.bytes["tables and constants"] for summary in summaries),
            "cache": cache,
            "working": sum(plan.planned_bytes for plan in plans) - cache + max(map(_workspace, graphs)),
        },
        tokenizer=device_tokenizer(folder, prompter.tokenizer, examples),
        prompt=pieces,
    )


def _workspace(graph: Graph) -> int:
    """An estimate of what XNNPACK allocates by itself: three of the largest tensor, or of one head's scores."""
    largest = 0
    for node in graph.nodes:
        shape = node.shape
        if node.op is ops.attend:
            query, keys = node.args[:2]
            shape = (query.shape[0], query.shape[1], query.shape[2] // keys.shape[1], keys.shape[2])
        if node.op is not ops.store:
            largest = max(largest, math.prod(dims.evaluate(dim, {dims.LENGTH: graph.max_length}) for dim in shape))
    return 3 * 4 * largest
