"""Any architecture's default config at a small size, with every kind of layer that it has."""

import dataclasses
from typing import Any

import transformers
from standin_shapes import WINDOW, Fields

_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")
_SMALL: dict[int, str] = {
    704: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions n_ctx max_seq_len model_max_length context_length",
    96: """intermediate_size dff dim_ff ffn_dim ffn_hidden_size d_inner decoder_ffn_dim dense_intermediate_size
        first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size""",
    128: "mamba_d_ssm",
    64: """hidden_size n_embd d_model embedding_dim word_embed_proj_dim lru_width attention_hidden_size
        ple_embed_dim""",
    48: """moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size shared_expert_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size q_lora_rank""",
    32: "kv_lora_rank router_hidden_size mamba_d_head mamba_head_dim o_lora_rank block_multiple_of",
    16: """head_dim swa_head_dim global_head_dim v_head_dim qk_nope_head_dim dim_head d_head kv_channels
        linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim
        hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank loop_gate_rank query_pre_attn_scalar
        mamba_chunk_size chunk_size block_size""",
    8: """num_experts n_routed_experts num_local_experts moe_num_experts qk_rope_head_dim rotary_dim mamba_d_state
        state_size ssm_state_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads swa_num_attention_heads
        linear_num_heads linear_num_value_heads mamba_n_heads mamba_num_heads time_step_rank mamba_dt_rank
        zero_expert_num""",
    3: "num_experts_per_tok num_experts_per_token moe_k moe_topk",
    2: """num_key_value_heads swa_num_key_value_heads num_kv_heads linear_num_key_heads n_group num_expert_group
        n_groups o_groups index_n_heads index_num_heads indexer_n_heads""",
    1: "topk_group first_k_dense_replace num_dense_layers",
}
_WINDOWS = """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
    local_attention floor_scale"""
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()} | dict.fromkeys(
    _WINDOWS.split(), WINDOW
)
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_BLT_PART = {
    "hidden_size": 64,
    "hidden_size_global": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 704,
}

# What the rules above can't know: fields that have to agree with each other, or that a default config leaves out.
_PARTICULAR: dict[str, Fields] = {
    "blt": {
        **dict.fromkeys(["patcher_config", "encoder_config", "decoder_config", "global_config"], _BLT_PART),
        "encoder_hash_byte_group_vocab": 100,
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        **{f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
        **dict.fromkeys(["head_dim", "swa_head_dim"], 24),
    },
    "gemma3n_text": {**_SHARED_KEYS, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "intermediate_size": 96},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 32},
    "gemma4_unified_text": _SHARED_KEYS | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "llama4_text": {"moe_layers": [1, 2]},
    "longcat_flash": {"head_dim": 8, "num_key_value_heads": 4, "num_layers": 2, "num_hidden_layers": 4},
    "mamba2": {"head_dim": 32},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 2048, "indexer_compress_ratio": 4},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}


def shrunk(model_type: str, **overrides: Any) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    declared: Fields = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: vars(default).get(name) for name in declared}
    fields: Fields = {name: token for name, token in _TOKENS.items() if values.get(name) is not None}
    for name in declared.keys() & _SIZES.keys():
        if isinstance(declared[name], int) and declared[name]:  # the others are derived, or switched off
            fields[name] = min(_SIZES[name], declared[name])
        elif values[name] is None and any(word in name for word in ("head", "expert")):
            fields[name] = _SIZES[name]
    if "kv_lora_rank" in fields:  # latent attention has keys for every head
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        fields.pop("head_dim", None)
    fields |= _few_layers(values)
    return transformers.AutoConfig.for_model(model_type, **fields | _PARTICULAR.get(model_type, {}) | overrides)


def _few_layers(values: Fields) -> Fields:
    """The first layer of each kind, the second layer and the last."""
    name = next((name for name in _DEPTHS if values.get(name)), None)
    if name is None:
        return {}
    depth = values[name]
    by_layer = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == depth}
    telling = [value for value in by_layer.values() if len(set(value)) < depth / 2]  # and not layers' numbers
    kinds = [tuple(value[layer] for value in telling) for layer in range(depth)]
    kept = sorted({*map(kinds.index, kinds), 1, depth - 1})
    return {name: len(kept)} | {key: [value[layer] for layer in kept] for key, value in by_layer.items()}
