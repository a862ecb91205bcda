"""Backends: each turns the same graphs into files."""

from etkit.backends.base import Backend
from etkit.backends.pt2 import Pt2
from etkit.backends.xnnpack import Xnnpack
from etkit.spec.recipe import BackendName, Recipe

_BACKENDS: dict[BackendName, type[Backend]] = {"xnnpack": Xnnpack, "pt2": Pt2}


def chosen_by(recipe: Recipe) -> Backend:
    return _BACKENDS[recipe.backend](recipe)
