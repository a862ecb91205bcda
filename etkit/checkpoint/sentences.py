"""A checkpoint's sentence-transformers files: the steps around its transformer, and its prompts."""

import json
from dataclasses import dataclass, replace
from typing import Any, get_args

from etkit.checkpoint.source import MODULES_FILE, Source
from etkit.errors import SAVE_AGAIN, EtkitError, UnsupportedError
from etkit.spec.embedding import MessageForm

KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")
_WHAT_EXPORTS = f"etkit exports embedders that are made of these: {', '.join(KNOWN_MODULES)}."
_PLAIN_CALL = {"method": "forward", "method_output_name": "last_hidden_state"}
# Settings of the Transformer module that change nothing of a text's embedding, or that are read below.
_UNDERSTOOD = {"max_seq_length", "do_lower_case", "modality_config", "unpad_inputs", "query_length", "document_length"}
_USUAL = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}


@dataclass(frozen=True)
class Step:
    """A module after the transformer."""

    kind: str
    source: Source
    config: dict[str, Any]


@dataclass(frozen=True)
class Sentences:
    root: Source
    transformer: Source
    steps: list[Step]
    max_length: int | None
    is_lowercased: bool
    message_form: MessageForm | None
    prompts: dict[str, str]
    default_prompt_name: str | None
    similarity: str
    kept_dimensions: int | None


def read_sentences(root: Source) -> Sentences:
    [(first, transformer), *others] = _modules(root)
    if first != "Transformer" or [kind for kind, _ in others if kind != "Dropout"][:1] != ["Pooling"]:
        raise UnsupportedError(f"{root.name} doesn't start with a Transformer and its Pooling.", _WHAT_EXPORTS)
    own, general = _transformer_settings(transformer), _optional_json(root, "config_sentence_transformers.json")
    if general.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise UnsupportedError(f"{root.name} is a {general['model_type']}, not a text embedder.", _WHAT_EXPORTS)
    prompts = {"query": "", "document": ""} | {
        name: text or "" for name, text in (general.get("prompts") or {}).items()
    }
    if general.get("default_prompt_name") not in (None, *prompts):
        raise EtkitError(f"The default prompt of {root.name} is not among its prompts.", SAVE_AGAIN)
    return Sentences(
        root=root,
        transformer=transformer,
        steps=[Step(kind, source, _optional_json(source, "config.json")) for kind, source in others],
        max_length=own.get("max_seq_length"),
        is_lowercased=bool(own.get("do_lower_case")),
        message_form=own.get("modality_config", {}).get("message", {}).get("format"),
        prompts=prompts,
        default_prompt_name=general.get("default_prompt_name"),
        similarity=general.get("similarity_fn_name") or "cosine",
        kept_dimensions=general.get("truncate_dim"),
    )


def _modules(root: Source) -> list[tuple[str, Source]]:
    """Each one's kind and folder."""
    try:
        entries = [
            (str(entry["type"]), str(entry["path"])) for entry in json.loads((root.folder / MODULES_FILE).read_bytes())
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise EtkitError(f"{MODULES_FILE} of {root.name} is damaged.", SAVE_AGAIN) from error
    if not entries or any(path.startswith("/") or ".." in path for _, path in entries):
        raise EtkitError(f"{MODULES_FILE} of {root.name} names no module, or one outside its folder.", SAVE_AGAIN)
    modules = []
    for full_name, path in entries:
        kind = full_name.rpartition(".")[2]
        if not full_name.startswith("sentence_transformers.") or kind not in KNOWN_MODULES:
            raise UnsupportedError(f"{root.name} has the module {full_name}, which etkit doesn't know.", _WHAT_EXPORTS)
        if kind in ("Pooling", "Dense", "LayerNorm") and not (root.folder / path / "config.json").is_file():
            raise EtkitError(f"{root.name} lacks the file {path}/config.json.", SAVE_AGAIN)
        modules.append((kind, replace(root, folder=root.folder / path)))
    return modules


def _optional_json(source: Source, name: str) -> dict[str, Any]:
    return source.read_json(name) if (source.folder / name).is_file() else {}


def _transformer_settings(source: Source) -> dict[str, Any]:
    files = sorted(source.folder.glob("sentence_*_config.json"))
    settings = source.read_json(files[0].name) if files else {}
    unusual = [key for key, value in settings.items() if value and key not in _UNDERSTOOD and value != _USUAL.get(key)]
    if settings.get("modality_config", {}).get("message", {"format": "flat"}).get("format") not in get_args(
        MessageForm
    ):
        unusual.append("modality_config")
    for modality, call in settings.get("modality_config", {}).items():
        if modality in ("text", "message") and not _PLAIN_CALL.items() <= call.items():
            unusual.append("modality_config")
    if unusual:
        raise UnsupportedError(
            f"{files[0].name} of {source.name} sets `{unusual[0]}`, which etkit can't follow.",
            "Save the embedder without that setting.",
        )
    return settings
