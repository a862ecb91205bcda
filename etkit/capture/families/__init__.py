"""What is special about an architecture, in a file named after its `model_type`. Plain decoders need none."""

import importlib
import importlib.util

from etkit.capture.families.base import Family
from etkit.checkpoint.parts import Loading

__all__ = ["Family", "find", "known_loading"]


def find(model_type: str | None) -> type[Family]:
    """The `FAMILY` of the module named `model_type`, or else the generic one."""
    name = f"{__name__}.{model_type}"
    if not str(model_type).isidentifier() or importlib.util.find_spec(name) is None:
        return Family
    return getattr(importlib.import_module(name), "FAMILY", Family)


def known_loading(model_type: str | None) -> Loading | None:
    family = find(model_type)
    return None if family is Family else Loading(family.auto_class, family.has_encoders, family.task)
