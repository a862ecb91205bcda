"""What is special about an architecture, in a file named after its `model_type`. Plain decoders need none."""

import importlib
import importlib.util
from typing import Any

from etkit.capture.families.base import Family, Multimodal
from etkit.checkpoint.parts import Loading
from etkit.spec.recipe import Encoders

__all__ = ["Family", "chosen", "find", "known_loading"]


def find(model_type: str | None) -> type[Family]:
    """The `FAMILY` of the module named `model_type`, or else the generic one."""
    name = f"{__name__}.{model_type}"
    if not str(model_type).isidentifier() or importlib.util.find_spec(name) is None:
        return Family
    return getattr(importlib.import_module(name), "FAMILY", Family)


def chosen(config: dict[str, Any], encoders: Encoders = "all") -> type[Family]:
    """The family that exports a model of this config with these encoders."""
    family = find(config.get("model_type"))
    if issubclass(family, Multimodal) and (encoders == "none" or not family.has_towers(config)):
        return family.for_text()
    return family


def known_loading(config: dict[str, Any], encoders: Encoders = "all") -> Loading | None:
    family = chosen(config, encoders)
    return None if family is Family else Loading(family.auto_class, family.has_encoders, family.task)
