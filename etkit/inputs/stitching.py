"""A prompt as the decoder takes it: token embeddings, with the encoders' at the placeholders."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from etkit.spec.media import Medium, placeholder_ids

Method = Callable[..., Tensor]  # of a bundle, as a function


@dataclass
class Unit:
    """One input of an encoder, and the positions that its embeddings take."""

    medium: Medium
    data: Tensor
    positions: Tensor

    def is_divided_at(self, position: int) -> bool:
        return bool(self.positions[0] < position <= self.positions[-1])


@dataclass
class Prompt:
    input_ids: Tensor  # [S]
    units: list[Unit]  # in order

    def followed_by(self, tokens: Sequence[Hashable]) -> "Prompt":
        return Prompt(torch.cat([self.input_ids, torch.tensor(tokens, dtype=torch.int64)]), self.units)

    def keys(self) -> list[Hashable]:
        """What stands at each position. Placeholders are told apart by their unit's content."""
        keys: list[Hashable] = list(self.input_ids.tolist())
        for unit in self.units:
            digest = hashlib.sha256(unit.data.contiguous().numpy().data).digest()
            for position in unit.positions.tolist():
                keys[position] = digest
        return keys

    def chunks(self, start: int, size: int) -> Iterator[slice]:
        """The prompt from `start` on, in runs of at most `size`. A unit whose tokens see each other stays whole."""
        whole = [unit for unit in self.units if unit.medium.bidirectional]
        while start < len(self.input_ids):
            stop = cut_before(min(start + size, len(self.input_ids)), whole)
            yield slice(start, stop)
            start = stop


def cut_before(position: int, units: Sequence[Unit]) -> int:
    """`position`; or, where a cut there would divide one of `units`, that unit's start."""
    return next((int(unit.positions[0]) for unit in units if unit.is_divided_at(position)), position)


def is_placeholder(ids: Tensor, media: Sequence[Medium]) -> Tensor:
    return torch.isin(ids, torch.tensor(sorted(placeholder_ids(media)), dtype=torch.int64))


class Stitcher:
    """Embeds a prompt a chunk at a time, encoding each unit when its first position comes up."""

    def __init__(self, prompt: Prompt, methods: Mapping[str, Method], media: Sequence[Medium]) -> None:
        self._ids = prompt.input_ids.masked_fill(is_placeholder(prompt.input_ids, media), 0)  # a table may lack them
        self._units, self._methods = prompt.units, methods
        self._last: tuple[Unit, Tensor] | None = None

    def embed(self, chunk: slice) -> Tensor:
        embeddings = self._methods["token_embedding"](self._ids[None, chunk])
        for unit in self._units:
            inside = ((unit.positions >= chunk.start) & (unit.positions < chunk.stop)).nonzero()[:, 0]
            if len(inside):
                embeddings[0, unit.positions[inside] - chunk.start] = self._encoded(unit)[0, inside]
        return embeddings

    def _encoded(self, unit: Unit) -> Tensor:
        if self._last is None or self._last[0] is not unit:
            self._last = unit, self._methods[unit.medium.method](unit.data)
        return self._last[1]
