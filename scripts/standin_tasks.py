"""Tiny stand-ins with random weights for the tasks beside generation, saved by their own libraries."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from standin_processors import make_tokenizer
from standins import random_weight

LANGUAGES, WINDOW_SECONDS = ["en", "de", "fr"], 2
_ENCODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
_BY_TURNS = {"layer_types": ["sliding_attention", "full_attention"]}
EMBEDDERS: dict[str, dict[str, Any]] = {
    "bert": _ENCODER,
    "mpnet": _ENCODER,
    "xlm-roberta": _ENCODER,
    "distilbert": {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 4},
    "modernbert": _ENCODER | _BY_TURNS | {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2},
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 12},
    "gemma3_text": _DECODER | _BY_TURNS | {"sliding_window": 12, "use_bidirectional_attention": True},
}


def randomized(model: Any) -> Any:
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(random_weight(name, weight, full=False))
    return model


def recognizer(folder: Path, **settings: Any) -> Path:
    """Whisper with a window of two seconds. `settings` are for generation."""
    trained = json.loads(make_tokenizer().backend_tokenizer.to_str())["model"]
    tokenizer = transformers.WhisperTokenizer(vocab=trained["vocab"], merges=[*map(tuple, trained["merges"])])
    names = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "nospeech", "notimestamps"]
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in names]})
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in [*names, "endoftext"]}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer) + 50 * WINDOW_SECONDS + 1,  # as in older checkpoints, the tokenizer lacks the times
        d_model=64,
        max_source_positions=50 * WINDOW_SECONDS,
        max_target_positions=160,
        begin_suppress_tokens=None,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()} | tokens,
    )
    model = randomized(transformers.WhisperForConditionalGeneration(config))
    usual = {
        "is_multilingual": True,
        "lang_to_id": {f"<|{code}|>": ids[code] for code in LANGUAGES},
        "task_to_id": {task: ids[task] for task in ("translate", "transcribe")},
        "no_timestamps_token_id": ids["notimestamps"],
        "prev_sot_token_id": ids["startofprev"],
        "max_initial_timestamp_index": 50,
        "suppress_tokens": [*range(60), *(ids[name] for name in names[:-1])],
        "begin_suppress_tokens": [220, ids["endoftext"]],
        "max_length": 24,
    }
    model.generation_config = transformers.GenerationConfig(**tokens | usual | settings)
    model.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


def embedder(
    folder: Path, model_type: str, head: Sequence[Any], *, is_chat: bool = False, longest: int = 48, **options: Any
) -> Path:
    """A transformer of `EMBEDDERS`, then the modules in `head`. `options` are `SentenceTransformer`'s."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    tokenizer, plain = make_tokenizer(), folder.with_name(f"{folder.name}-transformer")
    tokenizer.chat_template = tokenizer.chat_template if is_chat else None
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": longest + 2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=704, **EMBEDDERS[model_type] | tokens)
    transformers.AutoModel.from_config(config).save_pretrained(plain)
    tokenizer.save_pretrained(plain)
    model = SentenceTransformer(
        modules=[Transformer(str(plain), max_seq_length=longest), *head], device="cpu", **options
    )
    randomized(model).save(str(folder), create_model_card=False)
    return folder
