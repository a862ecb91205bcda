"""Qwen3.5 as published: Qwen3-VL's pictures and videos, in front of its own text model."""

from etkit.capture.families.base import Family
from etkit.capture.families.qwen3_vl import Qwen3VL


class Qwen35(Qwen3VL):
    @classmethod
    def for_text(cls) -> type[Family]:
        return Family


FAMILY = Qwen35
