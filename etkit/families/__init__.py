"""What is special about an architecture, in a file named after its `model_type`. Plain decoders need none."""

import importlib
import importlib.util

from etkit.families.base import Family

__all__ = ["Family", "find"]


def find(model_type: str | None) -> type[Family]:
    """The `FAMILY` of the module named `model_type`, or else the generic one."""
    name = f"{__name__}.{model_type}"
    if not str(model_type).isidentifier() or importlib.util.find_spec(name) is None:
        return Family
    return getattr(importlib.import_module(name), "FAMILY", Family)
