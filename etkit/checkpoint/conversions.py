"""Tensors that transformers puts together from a file's, such as a stack of experts: made when they are read."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from etkit.graph.lazy import Reader


@dataclass(eq=False)
class Conversion:
    """One of transformers' converters, with the stored tensors that it makes `name`, and perhaps others, from."""

    model: Any
    converter: Any
    name: str
    sources: list[tuple[str, str, Reader]] = field(default_factory=list)  # key, the pattern that it matched, reader

    def outlines(self) -> dict[str, Tensor]:
        """The results without their data."""
        return self._results(lambda tensor: tensor.to("meta"))

    def reader(self, name: str, read: Callable[["Conversion"], dict[str, Tensor]]) -> Reader:
        return lambda: read(self)[name]

    def _results(self, prepared: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, reader in self.sources:
            converter.add_tensor(self.name, key, pattern, prepared(reader()))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def recent_results() -> Callable[[Conversion], dict[str, Tensor]]:
    """Experts are read one by one, each from its layer's two stacks. So the last two conversions are kept."""
    return functools.lru_cache(maxsize=2)(Conversion._results)
