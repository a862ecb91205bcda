"""What is special about a processor or a tokenizer, in a file for each. The usual ones need none."""

import importlib
import pkgutil
from typing import Any

from etkit.inputs.adapters.base import Adapter, ChatOptions, class_names

__all__ = ["Adapter", "ChatOptions", "find"]


def find(processor: Any) -> type[Adapter]:
    """The `ADAPTER` of this folder that names the class of `processor` or of its tokenizer, or else the usual one."""
    classes = class_names(processor) | class_names(getattr(processor, "tokenizer", None))
    for module in pkgutil.iter_modules(__path__):
        adapter = getattr(importlib.import_module(f"{__name__}.{module.name}"), "ADAPTER", Adapter)
        if classes.intersection(adapter.classes):
            return adapter
    return Adapter
