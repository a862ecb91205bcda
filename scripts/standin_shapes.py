"""The configs of the stand-ins. TINY is the family table of the tests: its keys are the recipes' names."""

from typing import Any

Fields = dict[str, Any]

WINDOW = 8
_DECODER = {
    "vocab_size": 704, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 4096, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_ENCODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_HYBRID = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA3 = {**_HYBRID, "head_dim": 32, "query_pre_attn_scalar": 24}
_LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
_LONGROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 64,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
}  # fmt: skip
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}


def decoder(model_type: str, **fields: Any) -> Fields:
    return {"model_type": model_type, **_DECODER, **fields}


TINY: dict[str, Fields] = {
    "llama3": decoder("llama", rope_parameters=_LLAMA3_ROPE, tie_word_embeddings=True),
    "mistral": decoder("mistral", sliding_window=WINDOW),
    "qwen2": decoder("qwen2", use_sliding_window=True, **_HYBRID),
    "qwen3": decoder("qwen3", head_dim=32),
    "gemma": decoder("gemma", head_dim=32, num_key_value_heads=1),
    "gemma2": decoder("gemma2", attn_logit_softcapping=1.0, final_logit_softcapping=4.0, **_GEMMA3),
    "gemma3": decoder("gemma3_text", **_GEMMA3),
    "granite-moe": decoder(
        "granitemoe",
        num_local_experts=6,
        num_experts_per_tok=3,
        intermediate_size=64,
        residual_multiplier=0.22,
        attention_multiplier=0.25,
    ),
    "olmo": decoder("olmo", clip_qkv=1.5),
    "olmo2": decoder("olmo2"),
    "phi3": decoder("phi3", sliding_window=WINDOW),
    "phi4-mini": decoder(
        "phi3", rope_parameters=_LONGROPE, original_max_position_embeddings=64, tie_word_embeddings=True
    ),
    "smollm3": decoder("smollm3", no_rope_layer_interval=2),
    "granite": decoder(
        "granite", embedding_multiplier=3.0, logits_scaling=2.0, residual_multiplier=0.6, attention_multiplier=0.2
    ),
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 704,
        "n_embd": 64,
        "n_layer": 3,
        "n_head": 4,
        "n_positions": 1024,
        "scale_attn_by_inverse_layer_idx": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "lfm2": decoder("lfm2", layer_types=["conv", "full_attention", "conv"], block_multiple_of=32, conv_bias=True),
    "qwen3.5": decoder(
        "qwen3_5_text",
        head_dim=64,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_key_head_dim=16,
        linear_value_head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        rope_parameters=_MROPE | {"partial_rotary_factor": 0.25},
    ),
    "gemma4": decoder(
        "gemma4_text",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
        num_kv_shared_layers=2,
        head_dim=16,
        global_head_dim=32,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=704,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "smolvlm": {
        "model_type": "idefics3",
        "text_config": decoder("llama"),
        "scale_factor": 2,
        "pad_token_id": 0,
        "vision_config": {**_ENCODER, "image_size": 32, "patch_size": 8},
    },
    "gemma3-vision": {
        "model_type": "gemma3",
        "text_config": decoder("gemma3_text", **_GEMMA3),
        "mm_tokens_per_image": 9,
        "vision_config": {**_ENCODER, "image_size": 48, "patch_size": 8, "vision_use_head": False},
    },
    "llava": {
        "model_type": "llava",
        "text_config": decoder("llama"),
        "image_seq_length": 16,
        "vision_config": {
            **_ENCODER,
            "model_type": "clip_vision_model",
            "num_hidden_layers": 3,
            "image_size": 32,
            "patch_size": 8,
        },
    },
    "qwen3-vl": {
        "model_type": "qwen3_vl",
        "text_config": decoder("qwen3_vl_text", head_dim=16, rope_parameters=_MROPE),
        "vision_config": {
            "depth": 3,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_heads": 2,
            "patch_size": 16,
            "out_hidden_size": 64,
            "num_position_embeddings": 25,
            "deepstack_visual_indexes": [0, 1],
        },
    },
    "voxtral": {
        "model_type": "voxtral",
        "audio_token_id": 24,
        "text_config": decoder("llama", vocab_size=4096, max_position_embeddings=131072, head_dim=16),
        "audio_config": {**_ENCODER, "model_type": "voxtral_encoder", "hidden_size": 32, "num_mel_bins": 128},
    },
    "granite-speech": {
        "model_type": "granite_speech",
        "text_config": decoder("granite", logits_scaling=2.0, attention_multiplier=0.2),
        "has_lora_adapter": False,
        "encoder_config": {
            "num_layers": 2,
            "hidden_dim": 64,
            "num_heads": 2,
            "dim_head": 32,
            "output_dim": 42,
            "context_size": 50,
            "max_pos_emb": 64,
            "conv_kernel_size": 5,
        },
        "projector_config": {
            **_ENCODER,
            "model_type": "blip_2_qformer",
            "encoder_hidden_size": 64,
            "cross_attention_frequency": 1,
            "use_qformer_text_input": False,
        },
    },
}
TINY["smolvlm2"] = TINY["smolvlm"] | {"model_type": "smolvlm"}
TINY["qwen3.5-vision"] = {
    "model_type": "qwen3_5",
    "text_config": TINY["qwen3.5"],
    "vision_config": {key: value for key, value in TINY["qwen3-vl"]["vision_config"].items() if "deep" not in key},
}
TINY["lfm2-vl"] = {
    "model_type": "lfm2_vl",
    "text_config": TINY["lfm2"],
    "projector_hidden_size": 96,
    "vision_config": {**_ENCODER, "model_type": "siglip2_vision_model", "num_patches": 256, "vision_use_head": False},
}
TINY["gemma4-multimodal"] = {
    "model_type": "gemma4",
    "text_config": TINY["gemma4"],
    "vision_config": {**_ENCODER, "num_key_value_heads": 2, "head_dim": 32, "use_clipped_linears": True},
    "audio_config": {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96},
}


def _published(model_type: str, shapes: tuple[int, ...], **fields: Any) -> Fields:
    names = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "vocab_size",
    )
    return decoder(model_type, **dict(zip(names, shapes, strict=True)), max_position_embeddings=32768, **fields)


def _every(period: int, layers: int, usual: str) -> list[str]:
    return ["full_attention" if (index + 1) % period == 0 else usual for index in range(layers)]


# Voxtral-Mini-3B-2507, Qwen3-0.6B, gemma-3-1b-it, LFM2-350M, Qwen3.5-0.8B and gemma-4-E2B-it.
FULL: dict[str, Fields] = {
    "voxtral": {
        "model_type": "voxtral",
        "audio_token_id": 24,
        "text_config": _published("llama", (30, 3072, 8192, 32, 8, 128, 131072), rope_theta=1e8)
        | {"max_position_embeddings": 131072},
        "audio_config": {
            "model_type": "voxtral_encoder",
            "num_hidden_layers": 32,
            "hidden_size": 1280,
            "intermediate_size": 5120,
            "num_attention_heads": 20,
            "num_mel_bins": 128,
        },
    },
    "qwen3": _published("qwen3", (28, 1024, 3072, 16, 8, 128, 151936), tie_word_embeddings=True),
    "gemma3": _published("gemma3_text", (26, 1152, 6912, 4, 1, 256, 262144), sliding_window=512),
    "lfm2": _published(
        "lfm2",
        (16, 1024, 6656, 16, 8, 64, 65536),
        layer_types=["full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)],
    ),
    "qwen3.5": _published(
        "qwen3_5_text",
        (24, 1024, 3584, 8, 2, 256, 248320),
        layer_types=_every(4, 24, "linear_attention"),
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "gemma4": _published(
        "gemma4_text",
        (35, 1536, 6144, 8, 1, 256, 262144),
        layer_types=_every(5, 35, "sliding_attention"),
        sliding_window=512,
        global_head_dim=512,
        num_kv_shared_layers=20,
        hidden_size_per_layer_input=256,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
}
FULL["qwen3.5-vision"] = {
    "model_type": "qwen3_5",
    "text_config": FULL["qwen3.5"],
    "tie_word_embeddings": True,
    "vision_config": {
        "depth": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_heads": 12,
        "out_hidden_size": 1024,
    },
}
FULL["gemma4-multimodal"] = {  # transformers' defaults for the towers are E2B's
    "model_type": "gemma4",
    "text_config": FULL["gemma4"],
    "vision_config": {"use_clipped_linears": True},
    "audio_config": {"use_clipped_linears": True},
}

# The recipe keys with which the tests export a tiny stand-in, where it needs more than a context of 256.
EXPORT_OPTIONS: dict[str, dict[str, Any]] = {
    "qwen3-vl": {"context": 512, "image_tokens": 48},
    "qwen3.5-vision": {"context": 512, "image_tokens": 48},
    "lfm2-vl": {"context": 512, "image_tokens": 64},
    "gemma4-multimodal": {"context": 512, "image_tokens": 70, "clip_seconds": 6},
    "smolvlm2": {"context": 512},
    "voxtral": {"context": 2048},
    "granite-speech": {"context": 512, "clip_seconds": 6},
}
