"""An embedder's examples: sentences and paragraphs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from etkit.capture.methods import Methods
from etkit.graph.ir import Graph
from etkit.graph.sweep import Inputs
from etkit.inputs.texts import TextReader
from etkit.quantize import samples
from etkit.quantize.examples.base import POSITIONS, Course, Examples

_SURVEYED_POSITIONS = 512


class Texts(Examples):
    is_delicate = needs_groups = True

    def __init__(self, methods: Methods, reader: TextReader, file: str | None) -> None:
        self._methods, self._reader, self._file = methods, reader, file

    def for_survey(self) -> dict[str, Sequence[Sequence[Inputs]]]:
        return {self._methods.main_name: [[call] for call in self._calls(_built_in(), _SURVEYED_POSITIONS)]}

    def courses(self, rewrite: Callable[[Graph], None]) -> Iterator[Course]:
        calls = self._calls(samples.texts_in(self._file) if self._file else _built_in(), POSITIONS)
        if self._file:
            samples.require_enough(self._file, sum(ids.shape[1] for ids, _ in calls))
            calls = samples.topped_up(calls, self._calls(_built_in(), POSITIONS), lambda call: call[0])
        yield Course(self._methods.main, lambda: calls)

    def _calls(self, texts: Iterable[str], budget: int) -> list[Inputs]:
        calls: list[Inputs] = []
        prompts = itertools.cycle(dict.fromkeys([self._reader.prompt(None), *self._reader.prompts.values()]))
        for text in texts:
            calls += self._reader.inputs([text], next(prompts), may_cut=True)
            budget -= calls[-1][0].shape[1]
            if budget <= 0:
                break
        return calls


def _built_in() -> Iterator[str]:
    """Each turn, and the start of some, as short as a query."""
    for number, turn in enumerate(itertools.chain(*samples.built_in_texts())):
        yield turn
        yield " ".join(turn.split()[: 1 + number % 8])
