"""The constant methods from which the stock runners read a model's limits."""

from typing import Any

from etkit.backends.xnnpack.plan import Constants
from etkit.spec.manifest import Manifest


def constant_methods(manifest: Manifest, tokenizer: Any) -> dict[str, Constants]:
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
    for medium in manifest.media:
        modality = medium.method.removesuffix("_encoder")
        methods.setdefault("modality", [modality])
        methods[f"{modality}_token_id"] = [medium.placeholder_id]
    return methods
