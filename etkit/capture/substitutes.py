"""What is replaced in any model while it is traced, wherever transformers' models do a thing alike."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import NewGELUActivation

from etkit.capture import attention, experts, latent, recurrences
from etkit.capture.step import current_step

_Patch = tuple[Any, str, Any]  # an object, its attribute, and the substitute
_EVERY_KEY = "every key"


@contextlib.contextmanager
def substituted(model: Any) -> Iterator[None]:
    with attention.replaced(model), contextlib.ExitStack() as stack:
        for patch in _patches(model):
            stack.enter_context(mock.patch.object(*patch))
        yield


def attends_by_itself(model: torch.nn.Module) -> bool:
    return not any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in _sources(model))


def masks_its_states(model: torch.nn.Module) -> bool:
    """Whether it has recurrent layers, which take a padding mask to be of the call's own tokens."""
    return any(hasattr(source, "apply_mask_to_padding_states") for source in _sources(model))


def indexed_keys(model: torch.nn.Module) -> int | None:
    """How many keys the model's sparse attention picks. Up to that context it picks all, and is plain attention."""
    return min(_indexers(model).values(), default=None)


def _patches(model: torch.nn.Module) -> Iterator[_Patch]:
    # GPT-2 spells the tanh GELU out. As one operator it takes fewer nodes, and loses nothing to cancellation.
    yield NewGELUActivation, "forward", lambda module, x: F.gelu(x, approximate="tanh")
    functions: dict[str, Any] = dict(recurrences.BY_NAME)
    for indexer in _indexers(model):
        yield indexer, "forward", lambda *args, **kwargs: _EVERY_KEY
        functions |= dict.fromkeys(["create_compression_mask", "build_attention_mask_from_topk"], _causal_mask)
    for source in _sources(model):
        yield from ((source, name, function) for name, function in functions.items() if hasattr(source, name))
    for module in model.modules():
        if experts.is_stack(module):
            yield module, "forward", experts.routed.__get__(module)
        if latent.is_latent(module):
            yield module, "expand_kv", latent.unexpanded


def _causal_mask(*args: Any, **kwargs: Any) -> Tensor:
    return current_step().mask(None)


def _indexers(model: torch.nn.Module) -> dict[torch.nn.Module, int]:
    budgets = {}
    for name, module in model.named_modules():
        budget = getattr(module, "index_topk", None) or getattr(module, "token_budget", None)
        if budget and name.endswith("attn.indexer"):
            budgets[module] = budget
    return budgets


def _sources(model: torch.nn.Module) -> set[ModuleType]:
    """The Python modules that define the model's layers."""
    names = {type(module).__module__ for module in model.modules()}
    return {sys.modules[name] for name in names if name in sys.modules}
