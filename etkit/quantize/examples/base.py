"""What quantization asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from etkit.graph.ir import Graph
from etkit.graph.sweep import Inputs

POSITIONS = 12288  # of all calibration samples together


@dataclass
class Course:
    """A graph, and the calls on which its layers are calibrated. Those are made only if it has such layers."""

    graph: Graph
    calls: Callable[[], Sequence[Inputs]]
    name: str = ""


class Examples(ABC):
    # Its result is used as it is, and not only for a choice. Every input is then turned, and int8 is calibrated too.
    is_delicate: ClassVar[bool] = False
    needs_groups: ClassVar[bool] = False  # calibration alone doesn't make one int4 scale a row good enough

    @abstractmethod
    def for_survey(self) -> dict[str, Sequence[Sequence[Inputs]]]:
        """By method, a few short sequences of calls."""

    @abstractmethod
    def courses(self, rewrite: Callable[[Graph], None]) -> Iterator[Course]:
        """In the order in which data flows. A graph that is traced for calibration goes through `rewrite`."""
