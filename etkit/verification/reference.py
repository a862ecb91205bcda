"""The model as its owner ran it: put together by transformers and PEFT, in float32, with its adapter unmerged.

Nothing here is shared with the export's loader, on purpose: a fault in one has to show against the other.
"""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.modeling_utils import load_state_dict

from etkit.checkpoint.parts import Parts
from etkit.checkpoint.source import ADAPTER_FILES, WRAPPERS, Source
from etkit.errors import SAVE_AGAIN, EtkitError, first_line
from etkit.verification.embedding_reference import load_embedder

aten: Any = torch.ops.aten


class Widened(Tensor):
    """A matrix that is widened to float32 whenever it is used: Voxtral would take 19 GB that way at once."""

    fetch: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: torch.Size, fetch: Callable[[], Tensor]) -> "Widened":
        matrix = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))
        matrix.fetch = fetch
        return matrix

    @torch.inference_mode(False)  # as the matrix itself is: a view of one kind of tensor can't be the other
    def value(self) -> Tensor:
        return self.fetch().to("cpu", torch.float32)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return torch.nn.Parameter(Widened(self.shape, self.fetch), requires_grad=False)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default):
            return Widened(args[0].shape, args[0].fetch)
        if func is aten.embedding.default:
            return args[0].fetch()[args[1]].to("cpu", torch.float32)
        if func in (aten.stack.default, aten.cat.default) and all(isinstance(part, Widened) for part in args[0]):
            parts, *options = args  # as transformers joins a layer's experts while it loads them
            shape = func([torch.empty(part.shape, device="meta") for part in parts], *options).shape
            return Widened(shape, lambda: func([part.fetch() for part in parts], *options))
        if func._schema.is_mutable and isinstance(args[0], Widened):
            raise RuntimeError("a weight of the original can't be changed in place")
        args, kwargs = tree_map_only(Widened, Widened.value, (args, kwargs or {}))
        return func(*args, **kwargs)


def load_reference(parts: Parts, vocab_size: int) -> Any:
    """`vocab_size` is the size to which an adapter's owner resized the tables before loading it."""
    if parts.sentences:
        return load_embedder(parts)
    try:
        model = _pretrained(parts)
        if parts.adapter:
            _adapt(model, parts.adapter, vocab_size)
    except EtkitError:
        raise
    except Exception as error:  # the libraries raise whatever a bad file leads to
        raise EtkitError(f"transformers can't load {parts.named.name}: {first_line(error)}.", SAVE_AGAIN) from error
    return _for_inference(model)


def reference_of_loaded(model: Any) -> Any:
    """The caller's own model, as a copy that shares its weights: theirs keeps its type, its device and its mode."""

    def widened(weight: Tensor) -> Tensor:
        return torch.nn.Parameter(Widened(weight.shape, weight.detach), requires_grad=False)

    twin = copy.deepcopy(model, {id(w): widened(w) for w in model.parameters() if w.is_floating_point()})
    for module in list(twin.modules()):
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.cpu().float() if buffer.is_floating_point() else buffer.cpu())
        for name in ("activation_fake_quantizer", "weight_fake_quantizer"):
            if hasattr(module, name):
                setattr(module, name, None)
    return _for_inference(twin)


def _for_inference(model: Any) -> Any:
    # PyTorch's fused attention has no soft cap, and transformers then leaves the cap out.
    is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    for module in model.modules():  # a layer that PEFT replicated has its own copy of the config
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = "sdpa" if model._supports_sdpa and not is_capped else "eager"
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and not part._supports_sdpa:
            part.config._attn_implementation = "eager"
    return model.eval()


def _pretrained(parts: Parts) -> Any:
    trust = {"trust_remote_code": parts.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(parts.whole.folder, **trust)
    if hasattr(config, "quantization_config"):  # left by quantization-aware training
        del config.quantization_config
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    with torch.device("meta"):
        auto_class = getattr(transformers, parts.loading.auto_class)
        chosen = auto_class.from_config(config, **options, **trust)
    tensors = {key: tensor for file in parts.whole.shards() for key, tensor in _tensors(file).items()}
    model, report = type(chosen).from_pretrained(
        None, config=chosen.config, state_dict=tensors, output_loading_info=True, **options
    )
    if report["missing_keys"]:
        raise EtkitError(
            f"transformers leaves {min(report['missing_keys'])} of {parts.whole.name} at its initial value.",
            "Save the whole model again.",
        )
    return model


def _tensors(file: Path) -> dict[str, Tensor]:
    def deferred(key: str, tensor: Tensor) -> Tensor:
        if tensor.dim() < 2 or not tensor.is_floating_point():
            return tensor.clone()
        if file.suffix != ".safetensors":
            return Widened(tensor.shape, tensor.detach)
        return Widened(tensor.shape, lambda: safe_open(file, "pt").get_tensor(key))  # mapped only while it is used

    return {WRAPPERS.sub("", key): deferred(key, tensor) for key, tensor in load_state_dict(file).items()}


def _adapt(model: Any, adapter: Source, vocab_size: int) -> None:
    import peft

    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = True
    saved = {WRAPPERS.sub("", key): tensor for key, tensor in load_state_dict(adapter.files(ADAPTER_FILES)[0]).items()}
    # PEFT writes to the weights that the adapter saved whole; and to any, for starts such as PiSSA's.
    written = {tensor.shape for tensor in saved.values()}
    table = model.get_input_embeddings().weight
    is_resized = len(table) != vocab_size
    if is_resized:
        written.add(table.shape)
    writes_any = config.peft_type != "LORA" or config.init_lora_weights not in (True, False, "gaussian", "eva")
    parametrized = tuple(getattr(config, "target_parameters", None) or ())  # stacks of experts
    for name, weight in model.named_parameters():
        if isinstance(weight, Widened) and (writes_any or weight.shape in written or name.endswith(parametrized)):
            torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.value().clone()))
    if is_resized:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    report = peft.set_peft_model_state_dict(peft.PeftModel(model, config), saved)
    if untrained := [key for key in report.missing_keys if ".lora_" in key]:
        raise EtkitError(f"PEFT leaves {untrained[0]} of {adapter.name} at its initial value.", SAVE_AGAIN)
