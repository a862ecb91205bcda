"""Which folders make up a checkpoint: a whole model, and perhaps an adapter on it. No weight is read here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from etkit.checkpoint.sentences import Sentences, read_sentences
from etkit.checkpoint.source import ADAPTER_FILES, WEIGHT_FILES, Source, is_hub_name, locate
from etkit.errors import SAVE_AGAIN, EtkitError, UnsupportedError, UsageError
from etkit.inputs.adapters.base import class_names
from etkit.spec.tasks import EMBEDDING, GENERATION, SPEECH, Task

_WHAT_EXPORTS = (
    "etkit exports decoder-only models with their encoders, Whisper, and embedders saved by sentence-transformers."
)
_GIVE_BASE = "Pass --base with the float model's folder or hub name."


@dataclass(frozen=True)
class Loading:
    """How transformers loads an architecture. The defaults are a plain decoder's."""

    auto_class: str = "AutoModelForCausalLM"
    has_encoders: bool = False  # and so a processor around its tokenizer
    task: Task = GENERATION


KnownLoading = Callable[[dict[str, Any]], Loading | None]  # of a config whose `model_type` has a family


@dataclass(frozen=True)
class Parts:
    whole: Source  # has the config and all weights
    adapter: Source | None
    trust_remote_code: bool
    loading: Loading
    sentences: Sentences | None = None  # an embedder's

    @property
    def named(self) -> Source:
        """The one that the user named."""
        return self.adapter or self.whole

    @property
    def base(self) -> Source | None:
        """An adapter's model, if that lies elsewhere."""
        return None if self.whole == self.named else self.whole


def find_parts(
    name: str,
    known: KnownLoading,
    *,
    revision: str | None = None,
    base: str | None = None,
    base_revision: str | None = None,
    trust_remote_code: bool = False,
) -> Parts:
    """Locate a checkpoint. What its config shows to be unsupported is refused before any weight is downloaded."""
    named = locate(name, revision, code=trust_remote_code, weights=False)
    if not named.is_embedder():
        return _parts(name, named, known, base, base_revision, trust_remote_code)
    inner = read_sentences(named).transformer
    parts = _parts(
        name, inner, _as_embedder, base, base_revision, trust_remote_code, inner.folder.relative_to(named.folder)
    )
    return replace(parts, sentences=read_sentences(named))


def _as_embedder(config: dict[str, Any]) -> Loading:
    """Of an encoder-decoder, an embedder has only the encoder."""
    has_decoder = config.get("model_type") in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return Loading("AutoModelForTextEncoding" if has_decoder else "AutoModel", task=EMBEDDING)


def _parts(
    name: str, named: Source, known: KnownLoading, base: str | None, base_revision: str | None,
    trust_remote_code: bool, subfolder: Path = Path(),
) -> Parts:  # fmt: skip
    def fetched() -> Source:
        source = locate(name, named.revision, code=trust_remote_code)
        return replace(source, folder=source.folder / subfolder)

    if named.is_adapter() and not base and not _is_whole(named):
        base, base_revision = _trained_on(named)
    if not (named.is_adapter() and base):
        loading = _loading(named, known, trust_remote_code)
        named = _with_weights(fetched())
        return Parts(named, named if named.is_adapter() else None, trust_remote_code, loading)
    whole = locate(base, base_revision, code=trust_remote_code, weights=False)
    if whole.is_adapter() and whole.folder.resolve() != named.folder.resolve():
        raise UsageError(f"The base {whole.name} is an adapter itself.", f"Merge that one first. {_GIVE_BASE}")
    if is_quantized(_config(whole)):
        raise UsageError(f"The base of {named.name}, {whole.name}, is already quantized.", _GIVE_BASE)
    loading = _loading(whole, known, trust_remote_code)
    adapter = _with_weights(fetched(), whole=False)
    whole = _with_weights(locate(base, base_revision, code=trust_remote_code))
    return Parts(whole, adapter, trust_remote_code, loading)


def _is_whole(adapter: Source) -> bool:
    """Whether an adapter lies beside full weights, and not only beside a copy of their config."""
    if not (adapter.folder / "config.json").is_file():
        return False
    fetched = locate(adapter.name, adapter.revision) if adapter.revision else adapter
    return bool(fetched.files(WEIGHT_FILES))


def _trained_on(adapter: Source) -> tuple[str, str | None]:
    """The base that an adapter's config names, and its revision."""
    fields = adapter.read_json("adapter_config.json")
    name = fields.get("base_model_name_or_path")
    if not name:
        raise UsageError(f"{adapter.name} doesn't say which model it adapts.", _GIVE_BASE)
    # A relative path starts where the training ran, which is often just above the adapter.
    for place in (Path(name).expanduser(), adapter.folder.resolve().parent / name):
        if place.is_dir():
            return str(place), None
    if not is_hub_name(name):
        raise UsageError(f"{adapter.name} was trained on {name}, which is not there.", _GIVE_BASE)
    try:
        locate(name, fields.get("revision"), weights=False)
    except EtkitError as error:
        raise EtkitError(f"{adapter.name} was trained on {name}. {error.cause}", _GIVE_BASE) from error
    return name, fields.get("revision")


def _with_weights(source: Source, whole: bool = True) -> Source:
    if source.is_adapter() and not source.files(ADAPTER_FILES):
        raise EtkitError(f"{source.name} has an adapter_config.json, and no {ADAPTER_FILES[0]}.", SAVE_AGAIN)
    if whole and not source.shards():
        raise EtkitError(f"{source.name} has no model.safetensors or pytorch_model.bin, nor their index.", SAVE_AGAIN)
    for shard in source.shards() if whole else ():
        if not shard.is_file():
            raise EtkitError(f"{source.name} lacks the file {shard.name}.", SAVE_AGAIN)
    return source


def _config(source: Source) -> dict[str, Any]:
    if (source.folder / "config.json").is_file():
        return source.read_json("config.json")
    inner = sorted(file.parent for file in source.folder.glob("*/*config.json"))
    remedy = f"Did you mean {inner[-1]}?" if inner else "Give a checkpoint as `save_pretrained` writes it."
    raise UsageError(f"{source.name} has no config.json.", remedy)


def _loading(source: Source, known: KnownLoading, trust_remote_code: bool) -> Loading:
    """Refuses a model that etkit can't export."""
    fields = _config(source)
    model_type = fields.get("model_type")
    loading = known(fields)
    refuse_other_kinds(fields, source.name, loading)
    is_foreign = model_type not in CONFIG_MAPPING_NAMES and "auto_map" in fields
    if loading and (trust_remote_code or not is_foreign):
        return loading
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return Loading()
    if (loading or Loading()).auto_class in fields.get("auto_map", {}):
        if trust_remote_code:
            return Loading()
        raise UsageError(
            f"{source.name} needs to run code of its own.", "Read its .py files, then pass --trust-remote-code."
        )
    if model_type is None:
        raise EtkitError(f"config.json of {source.name} has no `model_type`.", SAVE_AGAIN)
    raise UnsupportedError(
        f"{source.name} is a '{model_type}' model, for which etkit has no family.",
        "A decoder with an encoder needs one: see docs/adding-a-model.md.",
    )


def is_quantized(config: dict[str, Any]) -> bool:
    """torchao's settings don't count: quantization-aware training leaves them beside float weights."""
    settings = config.get("quantization_config") or config.get("quantization")
    return bool(settings) and not (isinstance(settings, dict) and settings.get("quant_method") == "torchao")


def already_quantized(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is already quantized.", "Export its float original: etkit does the quantizing.")


def refuse_other_kinds(config: dict[str, Any], name: str, loading: Loading | None) -> None:
    if is_quantized(config):
        raise already_quantized(name)
    task = loading.task if loading else GENERATION
    if task == EMBEDDING:
        return
    if config.get("is_encoder_decoder") and task != SPEECH:
        raise UnsupportedError(f"{name} is an encoder-decoder model.", _WHAT_EXPORTS)
    [saved_as, *_] = config.get("architectures") or ["CausalLM"]
    has_head = any(word in saved_as for word in ("CausalLM", "LMHead", "Generation"))
    # A decoder that was saved without its head has one all the same, if that is tied to its table.
    is_bare_decoder = saved_as.endswith("Model") and config.get("model_type") not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not (has_head or is_bare_decoder):
        raise UnsupportedError(
            f"{name} is a {saved_as}: an encoder, or a model without a head for generating text.", _WHAT_EXPORTS
        )


def is_loaded_embedder(model: Any) -> bool:
    return "SentenceTransformer" in class_names(model)


def unwrapped(model: Any) -> Any:
    """The transformers model inside torch.compile's, data parallelism's and PEFT's wrappers. Its adapters stay in."""
    while not isinstance(model, PreTrainedModel):
        children = getattr(model, "_modules", {})
        if "base_model" in children:
            refuse_unmergeable(model.active_peft_config, "This adapter")
            model = model.get_base_model()
        elif wrapper := children.keys() & {"_orig_mod", "module"}:
            model = children[wrapper.pop()]
        else:
            raise UsageError(
                f"`model` can't be of type {type(model).__name__}.",
                "Pass a hub name, a folder, or a transformers, PEFT or sentence-transformers model.",
            )
    return model


def refuse_unmergeable(config: Any, name: str) -> None:
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise UnsupportedError(f"{name} is a learned prompt, which can't be merged into weights.", "Train a LoRA.")
