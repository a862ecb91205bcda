"""Dory runs some layers several times, and adds a layer to its cache for each time."""

from typing import Any
from unittest import mock

from torch import Tensor

from etkit.capture.families.base import Family
from etkit.capture.step import Step
from etkit.errors import UnsupportedError


class Looped(Family):
    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        if getattr(self.model.config, "recurrent_kv_cache_mode", "per_loop") != "per_loop":
            raise UnsupportedError("its earlier loops attend to the keys of its last, which etkit's cache can't give")
        # Every attention gets a cache of its own anyway.
        with mock.patch.object(step, "layers", (), create=True):
            return super().decode(step, inputs, **kwargs)


FAMILY = Looped
