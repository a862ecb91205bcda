"""Qwen3.5 as published, with a vision tower: its text model is exported."""

from etkit.capture.families.qwen3_5_text import FAMILY

__all__ = ["FAMILY"]
