"""SmolVLM2, which for pictures is Idefics3."""

from etkit.families.idefics3 import FAMILY

__all__ = ["FAMILY"]
