"""Qwen3.5 as published: Qwen3-VL's pictures and videos, in front of its own text model."""

from etkit.capture.families.base import Family
from etkit.capture.families.qwen3_5_text import Qwen35
from etkit.capture.families.qwen3_vl import Qwen3VL


class Qwen35Vision(Qwen3VL, Qwen35):
    @classmethod
    def for_text(cls) -> type[Family]:
        return Qwen35


FAMILY = Qwen35Vision
