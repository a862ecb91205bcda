"""The transformers model that gets traced: its own layers, with lazy weights and its adapter merged."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import AutoConfig, GenerationConfig

from etkit.checkpoint.matching import is_plain_float, matched
from etkit.checkpoint.parts import KnownLoading, Loading, Parts, already_quantized, refuse_other_kinds
from etkit.checkpoint.pooling import Head
from etkit.checkpoint.processors import given_processor, read_processor
from etkit.checkpoint.sentences import Sentences
from etkit.checkpoint.source import Licence, Source
from etkit.checkpoint.weights import attach, file_readers, readers_of
from etkit.errors import EtkitError, UnsupportedError, UsageError, first_line
from etkit.progress import notice


@dataclass
class Checkpoint:
    model: Any
    processor: Any  # a text model's is its tokenizer
    name: str
    revision: str | None = None
    licence: Licence = field(default_factory=Licence)
    base: Source | None = None  # an adapter's
    sentences: Sentences | None = None  # an embedder's

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer if isinstance(self.processor, transformers.ProcessorMixin) else self.processor


def open_checkpoint(parts: Parts, processor: Any, dtype: torch.dtype) -> Checkpoint:
    """The checkpoint in these folders. `processor`, unless it is None, takes the place of theirs."""
    model = _skeleton(parts, dtype)
    processor = read_processor(parts, model.config) if processor is None else given_processor(processor, parts.loading)
    stored = {key: reader for file in parts.whole.shards() for key, reader in file_readers(file).items()}
    attach(model, matched(model, stored, parts.whole.name), dtype)
    model.generation_config = _generation_config(parts)
    rows = model.get_input_embeddings().num_embeddings
    if parts.adapter:
        from etkit.checkpoint import adapters  # PEFT is slow to import

        adapters.add_adapter(model, parts.adapter)
        adapters.merge_adapters(model, parts.adapter.name)
    named, sentences = parts.named, parts.sentences
    if sentences:
        model.sentence_head = Head(sentences, dtype)
    licence = (sentences.root if sentences else named).licence().on_top_of(parts.whole.licence())
    checkpoint = Checkpoint(_ready(model, dtype), processor, named.name, named.revision, licence, parts.base, sentences)
    if model.get_input_embeddings().num_embeddings > rows >= len(checkpoint.tokenizer) and not named.has_tokenizer():
        notice(
            f"{named.name} enlarges the table, and has no tokenizer. If tokens were added, save it beside the adapter."
        )
    return checkpoint


def from_loaded(model: Any, known: KnownLoading, processor: Any, dtype: torch.dtype) -> Checkpoint:
    """A checkpoint that reads the weights of a model in memory, and changes nothing of it."""
    if processor is None:
        raise UsageError("A loaded model needs its tokenizer or processor.", "Pass it as `processor=`.")
    kind, loading = type(model).__name__, known(model.config.to_dict()) or Loading()
    refuse_other_kinds(model.config.to_dict() | {"architectures": [kind]}, kind, loading)
    if not model.can_generate():
        raise UnsupportedError(f"A {kind} has no head for generating text.", "Load it with AutoModelForCausalLM.")
    if any(weight.is_meta for weight in model.parameters()):
        raise UsageError("Some of this model's weights are not in memory.", "Pass its folder or name instead.")
    if not all(is_plain_float(weight) for weight in model.parameters() if weight.dim() > 1):
        raise already_quantized(f"This {kind}")
    name = without_path(model.name_or_path) or model.config.model_type
    hollow = {
        id(weight): torch.nn.Parameter(torch.empty_like(weight, device="meta"), False) for weight in model.parameters()
    }
    lazy = copy.deepcopy(model, hollow)
    attach(lazy, readers_of(model), dtype)
    if any(type(module).__module__.startswith("peft.") for module in lazy.modules()):
        from etkit.checkpoint import adapters

        adapters.merge_adapters(lazy, name)
    for inner, _ in list(lazy.named_modules()):
        if inner.endswith("_fake_quantizer"):  # of quantization-aware training: etkit does the rounding
            lazy.set_submodule(inner, torch.nn.Identity())
    folder = Path(model.name_or_path)
    licence = Source(folder, name).licence() if model.name_or_path and folder.is_dir() else Licence()
    return Checkpoint(_ready(lazy, dtype), given_processor(processor, loading), name, licence=licence)


def without_path(name: str) -> str:
    path = Path(name)
    return path.name if path.is_dir() or path.is_absolute() else name


def _skeleton(parts: Parts, dtype: torch.dtype) -> Any:
    """The model that the config describes, without weights."""
    trust = {"trust_remote_code": parts.trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(parts.whole.folder, **trust)
        auto_class = getattr(transformers, parts.loading.auto_class)
        vars(config).pop("quantization_config", None)
        with init_empty_weights(include_buffers=False):
            model = auto_class.from_config(config, dtype=dtype, attn_implementation="eager", **trust)
    except Exception as error:  # a model's constructor raises whatever a bad value leads to
        reason = first_line(error.__cause__ or error)
        remedy = "Install that package." if isinstance(error, ImportError) else "Mend its config.json."
        raise EtkitError(f"transformers can't build {parts.whole.name} from its config: {reason}.", remedy) from error
    if parts.sentences and getattr(model, "pooler", None):  # BERT's own, which an embedder doesn't use and may lack
        model.pooler = None
    model.tie_weights()
    return model


def _generation_config(parts: Parts) -> GenerationConfig:
    """From the first file that has the settings. Older checkpoints keep them in config.json."""
    source, file = parts.whole, "config.json"
    for candidate in (parts.whole, parts.named):
        if candidate.files(["generation_config.json"]):
            source, file = candidate, "generation_config.json"
    fields = source.read_json(file)
    try:
        return GenerationConfig.from_model_config(fields) if file == "config.json" else GenerationConfig(**fields)
    except (ValueError, TypeError) as error:
        raise EtkitError(f"{file} of {source.name} has a bad setting: {first_line(error)}.", "Mend it.") from error


def _ready(model: Any, dtype: torch.dtype) -> Any:
    """Every weight lazy, in `dtype` and under its final name; every buffer on the CPU."""
    attach(model, readers_of(model), dtype)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None:
                is_half = buffer.dtype in (torch.float16, torch.bfloat16)
                module._buffers[name] = buffer.to("cpu", dtype if is_half else buffer.dtype)
    return model.eval()
