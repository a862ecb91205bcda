"""The unmodified transformers model, with lazy weights. It is both what gets traced and the reference."""

import copy
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from etkit import families
from etkit.checkpoint.source import Source, locate
from etkit.checkpoint.weights import LazyWeight, Reader, safetensors_readers
from etkit.errors import EtkitError, UnsupportedError, UsageError, first_line

_WHAT_EXPORTS = "etkit exports decoder-only models, and multimodal models with such a decoder."


@dataclass
class Checkpoint:
    model: Any
    processor: Any  # a text model's is its tokenizer
    name: str
    revision: str | None = None
    licence: str | None = None

    @property
    def tokenizer(self) -> Any:
        return (
            getattr(self.processor, "tokenizer", self.processor)
            if isinstance(self.processor, transformers.ProcessorMixin)
            else self.processor
        )


def open_checkpoint(name: str, revision: str | None, dtype: torch.dtype, trust_remote_code: bool) -> Checkpoint:
    try:
        source = locate(name, revision, code=trust_remote_code, weights=False)
        base_name = source.adapter_base()
        base = locate(base_name, code=trust_remote_code, weights=False) if base_name else source
        config = _read_config(base, trust_remote_code)
        source = locate(name, revision, code=trust_remote_code)
        base = locate(base_name, code=trust_remote_code) if base_name else source
        has_tokenizer = any((source.folder / file).exists() for file in ("tokenizer_config.json", "tekken.json"))
        processor = _read_processor(source if has_tokenizer else base, config, trust_remote_code)
        model = _lazy(base, config, dtype, trust_remote_code) if not base_name else None
        if model is None:  # only transformers or PEFT can put these weights together, and they do so in memory
            loaded = _loaded(base, config, trust_remote_code)
            model = _lazy_copy(_merged(loaded, source, processor) if base_name else loaded, dtype)
    except (SafetensorError, json.JSONDecodeError, FileNotFoundError) as error:
        raise EtkitError(
            f"A file of {name} is missing or damaged: {first_line(error)}.", "Download or save it again."
        ) from error
    return Checkpoint(model, processor, source.name, source.revision, source.licence() or base.licence())


def from_loaded(model: Any, processor: Any, dtype: torch.dtype) -> Checkpoint:
    """A checkpoint that reads the weights of a model in memory, and changes nothing of it."""
    if not isinstance(model, PreTrainedModel):
        raise UsageError(
            f"Can't export a {type(model).__name__}.",
            "Pass a transformers model; for PEFT, `model.merge_and_unload()`.",
        )
    if processor is None:
        raise UsageError("A loaded model needs its tokenizer or processor.", "Pass it as `processor=`.")
    _refuse_other_kinds(model.config.to_dict(), type(model).__name__)
    name = Path(model.name_or_path).name if Path(model.name_or_path).is_dir() else model.name_or_path
    return Checkpoint(_lazy_copy(model, dtype), copy.deepcopy(processor), name or model.config.model_type)


def _read_config(source: Source, trust_remote_code: bool) -> Any:
    file = source.folder / "config.json"
    if not file.is_file():
        raise UsageError(
            f"{source.name} has no config.json.", "--model takes a checkpoint as `save_pretrained` writes it."
        )
    fields = json.loads(file.read_bytes())
    _refuse_other_kinds(fields, source.name)
    model_type = fields.get("model_type")
    if not (model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or families.find(model_type) is not families.Family):
        if "AutoModelForCausalLM" not in fields.get("auto_map", {}):
            raise UnsupportedError(
                f"{source.name} is a '{model_type}' model, for which etkit has no family.", _WHAT_EXPORTS
            )
        if not trust_remote_code:
            raise UsageError(
                f"{source.name} needs to run code of its own.", "Read its .py files, then pass --trust-remote-code."
            )
    return AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)


def _refuse_other_kinds(config: dict[str, Any], name: str) -> None:
    if config.get("quantization_config") or config.get("quantization"):
        raise UnsupportedError(f"{name} is already quantized.", "Export its float original: etkit does the quantizing.")
    if config.get("is_encoder_decoder"):
        raise UnsupportedError(f"{name} is an encoder-decoder model.", _WHAT_EXPORTS)
    classes = config.get("architectures") or []
    if classes and not any(word in classes[0] for word in ("CausalLM", "LMHead", "Generation")):
        raise UnsupportedError(
            f"{name} is a {classes[0]}: an encoder, or a model without a head for generating text.", _WHAT_EXPORTS
        )


def _read_processor(source: Source, config: Any, trust_remote_code: bool) -> Any:
    loader = AutoProcessor if families.find(config.model_type).modality else AutoTokenizer
    remedy = "Save the model's tokenizer or processor into the same folder."
    if not any(
        file for pattern in ("tokenizer.*", "tekken.json", "vocab.*", "*.model") for file in source.folder.glob(pattern)
    ):
        raise UsageError(f"{source.name} has no tokenizer.", remedy)
    try:
        return loader.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        raise EtkitError(
            f"Can't load the tokenizer or processor of {source.name}: {first_line(error)}.", remedy
        ) from error


def _auto_class(config: Any) -> Any:
    return getattr(transformers, families.find(config.model_type).auto_class)


def _lazy(source: Source, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model over its safetensors files; None if its weights aren't the files' tensors, one for one."""
    with init_empty_weights(include_buffers=False):
        model = _auto_class(config).from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=trust_remote_code
        )
    model.tie_weights()
    transforms = get_model_conversion_mapping(model)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if transform not in converters]
    tensors = model.state_dict(keep_vars=True)
    readers = {}
    for key, reader in safetensors_readers(source.folder).items():
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if not converted and name in tensors and reader().shape == tensors[name].shape:
            readers[name] = reader
    # Tied weights are one tensor, unless the files hold different values for them.
    for _, group in itertools.groupby(
        sorted(tensors, key=lambda name: id(tensors[name])), lambda name: id(tensors[name])
    ):
        names = list(group)
        first = next((readers[name] for name in names if name in readers), None)
        if first is None:
            return None
        readers.update(
            {
                name: first
                for name in names
                if readers.get(name, first) is first or torch.equal(readers[name](), first())
            }
        )
    if (source.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(source.folder)
    return _attach(model, readers, dtype)


def _loaded(source: Source, config: Any, trust_remote_code: bool) -> Any:
    options = {
        "config": config,
        "dtype": "auto",
        "attn_implementation": "eager",
        "trust_remote_code": trust_remote_code,
    }
    try:
        model, report = _auto_class(config).from_pretrained(source.folder, output_loading_info=True, **options)
    except (OSError, RuntimeError) as error:
        raise EtkitError(
            f"Can't load the weights of {source.name}: {first_line(error)}.", "Download or save it again."
        ) from error
    if report["missing_keys"]:
        raise EtkitError(
            f"{source.name} lacks the weight {min(report['missing_keys'])}.", "Save the whole model again."
        )
    return model


def _merged(model: Any, adapter: Source, processor: Any) -> Any:
    from peft import PeftModel  # slow to import

    tokens = len(getattr(processor, "tokenizer", processor))
    if tokens > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = PeftModel.from_pretrained(model.float(), adapter.folder)
    if adapted.active_peft_config.is_prompt_learning:
        raise UnsupportedError(
            f"{adapter.name} is a learned prompt, which can't be merged into weights.", "Use a LoRA adapter."
        )
    return adapted.merge_and_unload()


def _lazy_copy(model: Any, dtype: torch.dtype) -> Any:
    hollow = {id(weight): torch.nn.Parameter(torch.empty_like(weight, device="meta")) for weight in model.parameters()}
    readers = {id(weight): weight.detach for weight in model.parameters()}
    if any(weight.is_meta for weight in model.parameters()):
        raise UsageError("Some of this model's weights are not in memory.", "Pass its folder or name instead.")
    names = {name: readers[id(weight)] for name, weight in model.named_parameters(remove_duplicate=False)}
    return _attach(copy.deepcopy(model, hollow), names, dtype)


def _attach(model: Any, readers: dict[str, Reader], dtype: torch.dtype) -> Any:
    weights: dict[Reader, LazyWeight] = {}
    for name, reader in readers.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        tensor = getattr(module, attribute)
        kind = dtype if tensor.is_floating_point() else tensor.dtype
        if attribute in module._parameters:
            module._parameters[attribute] = weights.setdefault(reader, LazyWeight(name, reader, tensor.shape, kind))
        else:
            module._buffers[attribute] = reader().to(tensor.dtype, copy=True)
    for module in model.modules():
        module._buffers.update({name: buffer.cpu() for name, buffer in module._buffers.items() if buffer is not None})
    # PyTorch's fused attention has no soft cap, and transformers then leaves the cap out.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    model.config._attn_implementation = "sdpa" if model._supports_sdpa and not capped else "eager"
    return model.eval()
