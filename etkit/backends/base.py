"""What the exporter and its check ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from etkit.capture.methods import Methods
from etkit.quantize.plan import Plan
from etkit.spec.manifest import Manifest
from etkit.spec.media import Modality
from etkit.spec.recipe import Recipe


@dataclass
class Exchange:
    """One call of a written method."""

    inputs: Sequence[Tensor]
    results: Sequence[Tensor]


Sequences = Sequence[Sequence[Exchange]]  # in each, the calls follow each other from position 0


@dataclass
class FileNames:
    methods: dict[str, str]
    preprocessors: dict[Modality, str]


class Written(ABC):
    """A bundle's programs, and the graphs that they were made from."""

    @abstractmethod
    def audit(self, exchanges: Mapping[str, Sequences], scratch: Path) -> float:
        """The largest error of these calls, by method, against the graphs. Raises a Fault past the float tolerance."""


class Backend(ABC):
    suffix: ClassVar[str]  # of its files, and of a bundle's default name
    is_for_apps: ClassVar[bool]  # the stock runners take its files, so the bundle tells apps how to call them

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @abstractmethod
    def disk_per_weight(self) -> int:
        """The bytes that writing needs at its peak."""

    @abstractmethod
    def file_names(self, methods: Methods) -> FileNames: ...

    @abstractmethod
    def bytes_by_scheme(self, plan: Plan) -> dict[str, int]:
        """Of the matrices, if the files hold them as `plan` says."""

    @abstractmethod
    def write(self, folder: Path, methods: Methods, plan: Plan, manifest: Manifest, tokenizer: Any) -> Written:
        """Write the files that `manifest` names."""

    def _method_files(self, methods: Methods, apart: Sequence[str]) -> dict[str, str]:
        """A file of its own for each method in `apart`, and one for all others."""
        return {name: f"{name if name in apart else 'model'}.{self.suffix}" for name in methods.graphs}
