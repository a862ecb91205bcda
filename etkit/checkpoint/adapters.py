"""Put a PEFT adapter on a lazy model, and merge it into each weight when that is read."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor
from torch.nn import Module

from etkit.checkpoint.parts import refuse_unmergeable
from etkit.checkpoint.source import ADAPTER_FILES, Source
from etkit.checkpoint.weights import attach, file_readers, readers_of
from etkit.errors import SAVE_AGAIN, EtkitError, UnsupportedError, first_line
from etkit.graph.lazy import LazyWeight

_OTHER_BASE = "Pass --base with the model that it was trained on."
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # other ways to start a LoRA change the base's weights


def add_adapter(model: Any, adapter: Source) -> None:
    """Give `model` the adapter's layers, as PEFT does."""
    adapter.read_json("adapter_config.json")
    try:
        config = PeftConfig.from_pretrained(str(adapter.folder))
    except (ValueError, TypeError, KeyError) as error:
        raise EtkitError(f"PEFT can't read the config of {adapter.name}: {first_line(error)}.", SAVE_AGAIN) from error
    refuse_unmergeable(config, adapter.name)
    config.inference_mode = True
    tensors = {key: read() for key, read in file_readers(adapter.files(ADAPTER_FILES)[0]).items()}
    _resize_tables(model, _table_rows(model, config, tensors))
    is_plain = config.peft_type == "LORA" and config.init_lora_weights in _PLAIN_STARTS
    overwritten = {tensor.shape for tensor in tensors.values()}
    _load(model, [weight for weight in model.parameters() if not is_plain or weight.shape in overwritten])
    try:
        adapted = PeftModel(model, config)
        report = set_peft_model_state_dict(adapted, tensors)
    except KeyError as error:
        raise EtkitError(f"{adapter.name} lacks the tensor {error.args[0]}.", SAVE_AGAIN) from error
    except (ValueError, RuntimeError, TypeError, ImportError) as error:
        detail = first_line(ValueError(str(error).rpartition("\n\t")[2]))  # torch lists each misfit on a line
        raise EtkitError(
            f"{adapter.name} doesn't fit its base: {detail}.", f"Check its config. {_OTHER_BASE}"
        ) from error
    # With a resized table, PEFT writes a saved module's weight a second time, under a name that it never reads.
    if strays := [_as_saved(key) for key in report.unexpected_keys if not key.endswith(".modules_to_save.weight")]:
        raise EtkitError(f"The tensor {strays[0]} of {adapter.name} matches nothing in its base.", _OTHER_BASE)
    own = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    if lacking := own & {*map(_as_saved, report.missing_keys)}:
        raise EtkitError(f"{adapter.name} lacks the tensor {min(lacking)}.", f"Save it again. {_OTHER_BASE}")


def _as_saved(name: str) -> str:
    return name.replace(".default", "")


def _tables(model: Any) -> list[Module]:
    """An embedder has no head."""
    return [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]


def _table_rows(model: Any, config: Any, tensors: Mapping[str, Tensor]) -> int:
    """The size that the vocabulary had in training. It is often rounded up, so the tokenizer doesn't tell."""
    names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in _tables(model)]
    axes = {"weight": 0, "base_layer.weight": 0, "lora_B.weight": 0, "lora_embedding_A": 1}
    for name in names:
        for ending, axis in axes.items():
            for key, tensor in tensors.items():
                if key.replace(".token_adapter", "").endswith(f".{name}.{ending}"):
                    return tensor.shape[axis]
    trained = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
    if isinstance(trained, dict):
        trained = [token for tokens in trained.values() for token in tokens]
    return max([model.get_input_embeddings().num_embeddings, *(token + 1 for token in trained)])


def _resize_tables(model: Any, rows: int) -> None:
    """New rows are not numbers until the adapter fills them, so that any which it doesn't are noticed."""
    before = model.get_input_embeddings().num_embeddings
    if rows != before:
        _load(model, [weight for table in _tables(model) for weight in table.parameters()])
        model.resize_token_embeddings(rows, mean_resizing=False)
        for table in _tables(model):
            table.get_parameter("weight").data[before:] = torch.nan


def _load(model: Any, weights: list[Any]) -> None:
    """Bring these weights into memory, where PEFT can change them. Tied ones stay tied."""
    copies = {id(weight): copy.deepcopy(weight) for weight in weights if isinstance(weight, LazyWeight)}
    for module in model.modules():
        for name, weight in module._parameters.items():
            module._parameters[name] = copies.get(id(weight), weight)


def merge_adapters(model: Any, name: str) -> None:
    """Replace each of PEFT's layers by a plain one.

    Each is merged in a copy of its own, so an adapter on one side of a tied table leaves the other side alone.
    """
    merged_stack = functools.lru_cache(maxsize=2)(_merged_weight)  # a layer's two are read once for each expert
    for path, layer in list(_adapted_layers(model, "")):
        try:
            plain = _merged(layer)
        except (NotImplementedError, ValueError, RuntimeError, TypeError) as error:
            raise UnsupportedError(
                f"The adapter of {name} can't be merged into {path}: {first_line(error)}.", "Train a plain LoRA."
            ) from error
        _refuse_unfilled(plain, path, name)
        readers = {
            key: functools.partial(merged_stack if weight.dim() == 3 else _merged_weight, layer, key)
            for key, weight in plain.named_parameters()
        }
        attach(plain, readers, torch.float32)
        model.set_submodule(path, plain)
    for path, module in model.named_modules():
        if module in _tables(model) and not isinstance(module.weight, LazyWeight):
            _refuse_unfilled(module, path, name)
    if len(_tables(model)) == 2:
        _tie_if_equal(model)


def _adapted_layers(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield prefix + name, child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


@torch.inference_mode(False)
@torch.no_grad()
def _merged(layer: Any) -> Module:
    layer = copy.deepcopy(layer)
    is_enabled = not layer.disable_adapters
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=is_enabled, safe_merge=False, adapter_names=None)
    plain = layer.get_base_layer()
    if any(getattr(layer, "lora_bias", {}).values()) and plain.bias is None:
        plain.bias = torch.nn.Parameter(torch.zeros(layer.out_features))
    if is_enabled:
        layer.merge()
    return plain


def _merged_weight(layer: Module, name: str) -> Tensor:
    return _merged(layer).get_parameter(name).detach()


def _refuse_unfilled(module: Module, path: str, name: str) -> None:
    if any(weight.isnan().any() for weight in module.parameters()):
        raise EtkitError(
            f"The adapter of {name} leaves values of {path} that are not numbers: its training diverged, or the "
            "rows of added tokens were not saved.",
            "Take an earlier checkpoint, or save it with `save_embedding_layers=True`.",
        )


def _tie_if_equal(model: Any) -> None:
    table, head = _tables(model)
    first, second = (readers_of(module)["weight"] for module in (table, head))
    is_tied = table.weight is head.weight or torch.equal(first().float(), second().float())
    if is_tied:
        head._parameters["weight"] = table._parameters["weight"]
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
