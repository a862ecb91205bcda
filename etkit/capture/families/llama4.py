"""Llama 4 as published. Its text model alone is exported."""

from etkit.capture.families.llama4_text import Llama4

FAMILY = Llama4
