"""The tokenizer, the processor and the configs, saved without a trace of the machine that they came from."""

import copy
import json
from pathlib import Path
from typing import Any

import transformers

from etkit.checkpoint.processors import without_lengths
from etkit.errors import UnsupportedError

_DROPPED_KEYS = {
    "_name_or_path",
    "name_or_path",
    "auto_map",
    "token",
    "use_auth_token",
    "cache_dir",
    "is_local",
    "local_files_only",
}


def save_assets(folder: Path, model: Any, processor: Any) -> str:
    """Returns the name of the class that loads the processor."""
    name = type(processor).__name__
    if not type(processor).__module__.startswith("transformers."):
        if not hasattr(processor, "backend_tokenizer"):
            raise UnsupportedError(
                f"The tokenizer {name} is the checkpoint's own code, and a bundle runs none.",
                "Convert it to a tokenizer.json.",
            )
        processor = transformers.TokenizersBackend(
            tokenizer_object=processor.backend_tokenizer,
            chat_template=processor.chat_template,
            **processor.special_tokens_map,
        )
        name = type(processor).__name__
    without_lengths(processor).save_pretrained(folder)
    if spellings := getattr(getattr(processor, "tokenizer", None), "english_spelling_normalizer", None):
        (folder / "normalizer.json").write_text(
            json.dumps(spellings)
        )  # Whisper's tokenizer reads it, and doesn't save it
    model.config.to_json_file(folder / "config.json")
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        generation.cache_implementation = None  # the cache is the bundle's own
        generation.to_json_file(folder / "generation_config.json")
    for file in folder.glob("*config.json"):
        file.write_text(json.dumps(_scrubbed(json.loads(file.read_bytes())), indent=2) + "\n")
    return name


def _scrubbed(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _scrubbed(item) for key, item in value.items() if key not in _DROPPED_KEYS and not _is_path(item)}


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and "\n" not in value and Path(value).is_absolute() and len(Path(value).parts) > 2
