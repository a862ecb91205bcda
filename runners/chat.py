"""A conversation on a runner that only ever goes forward, or starts again."""

import itertools
import math
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import Any

from media import Segment
from prompts import Bundle, Turn
from replies import Reply, read_reply


@dataclass
class Runner:
    generate: Callable[[list[Segment], int], list[str]]  # segments and a limit, to the text of each new token
    join: Callable[[list[str]], str]  # tokens into text
    encode: Callable[[str], list[int]]
    reset: Callable[[], None]


@dataclass
class _Exchange:
    """A user's turn, and all that followed it. It is kept or dropped whole."""

    turn: Turn
    results: list[list[str]] = field(default_factory=list)  # after each reply but the last
    replies: list[tuple[str, str]] = field(default_factory=list)  # each as it was generated, and without its thinking


class Chat:
    def __init__(self, bundle: Bundle, runner: Runner) -> None:
        self._bundle, self._runner, self._context = bundle, runner, bundle.facts["limits"]["stock_context"]
        self._keeps_thinking = bundle.prompt.get("thinking", {}).get("is_kept", True)
        self._kept: list[_Exchange] = []
        self._used = 0  # positions of the cache, beside those of `_uncounted`
        self._uncounted: list[Segment] = []
        self._carried = ""  # the last token of a reply that was cut short: it never reached the cache
        self._is_stale = False  # the cache holds what the next prompt mustn't have
        self.waiting_calls = 0

    def send(self, turn: Turn, limit: int) -> dict[str, Any]:
        if self._kept and not self._keeps_thinking:
            self._is_stale |= any(whole != said for whole, said in self._kept[-1].replies)
        self._kept.append(_Exchange(turn))
        return self._reply(self._bundle.turn_parts(turn, len(self._kept) == 1), limit)

    def send_results(self, results: list[str], limit: int) -> dict[str, Any]:
        self._kept[-1].results.append(results)
        return self._reply(self._bundle.result_parts(results), limit)

    def _reply(self, added: list[Segment], limit: int) -> dict[str, Any]:
        bundle, runner, stops = self._bundle, self._runner, set(self._bundle.facts["stop_tokens"].values())
        reserve, turns = min(limit, self._context // 4), len(self._kept)
        parts = [self._carried, *added]
        if self._is_stale or (turns > 1 and self._room(reserve, bundle.segments(parts)) < reserve):
            parts = self._again(reserve)
        tokens: list[str] = []
        while True:
            segments = bundle.segments(parts)
            self._uncounted += segments
            new = runner.generate(segments, max(1, self._room(limit - len(tokens), [])))
            tokens, self._used = tokens + new, self._used + len(new) - 1
            if stops.intersection(tokens) or len(tokens) >= limit or len(self._kept) == 1:
                break
            parts = [*self._again(len(tokens) + reserve), runner.join(tokens)]
        end = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
        text = generated = runner.join(tokens[:end])
        for ending in bundle.facts["stop_texts"]:
            text = text.partition(ending)[0]
        self._carried = "" if end < len(tokens) else runner.join(tokens[-1:])
        self._is_stale = text != generated or end < len(tokens) - 1  # the runner went on past the reply's end
        has_stopped = end < len(tokens) or text != generated
        reply = read_reply(text, str(added[-1]), bundle, has_stopped)
        self._kept[-1].replies.append((text, reply.said))
        self.waiting_calls = len(reply.tool_calls)
        return _as_json(reply) | {
            "stopped": has_stopped,
            "trimmed_turns": turns - len(self._kept),
            "generated": generated,
            "segments": [segment if isinstance(segment, str) else list(segment.shape) for segment in segments],
        }

    def _room(self, wanted: int, coming: list[Segment]) -> int:
        """How many of `wanted` positions are free. No token is shorter than a byte, which mostly saves tokenizing."""
        if self._used + self._count(self._uncounted + coming, str.encode) + wanted <= self._context:
            return wanted
        self._used, self._uncounted = self._used + self._count(self._uncounted, self._runner.encode), []
        return min(wanted, self._context - self._used - self._count(coming, self._runner.encode))

    def _again(self, room: int) -> list[Segment]:
        """Start again, with all turns if they leave `room`. If not, so that this is rare, with half of what fits."""
        self._runner.reset()
        self._used, self._uncounted, parts = 0, [], self._parts(self._kept)
        if self._positions(parts) + room > self._context:
            wanted = (self._positions(self._parts(self._kept[-1:])) + self._context - room) // 2
            while len(self._kept) > 1 and self._positions(parts) > wanted:
                del self._kept[0]
                parts = self._parts(self._kept)
        return parts

    def _parts(self, exchanges: list[_Exchange]) -> list[Segment]:
        bundle, parts = self._bundle, list[Segment]()
        for exchange in exchanges:
            prompts = [bundle.turn_parts(exchange.turn, not parts), *map(bundle.result_parts, exchange.results)]
            for prompt, reply in itertools.zip_longest(prompts, exchange.replies):
                if reply and exchange is not exchanges[-1] and not self._keeps_thinking:
                    parts += [*prompt[:-1], str(prompt[-1]).removesuffix(bundle.latest_only), reply[1]]
                else:
                    parts += [*prompt, reply[0]] if reply else prompt
        return parts

    def _positions(self, parts: list[Segment]) -> int:
        return self._count(self._bundle.segments(parts), self._runner.encode)

    def _count(self, segments: list[Segment], encode: Callable[[str], Sized]) -> int:
        total = 0
        for segment in segments:
            if isinstance(segment, str):
                total += len(encode(segment))
            else:
                medium = self._bundle.medium("image" if segment.dim() == 4 else "audio")
                axis, most = medium["variable_axis"], medium["tokens_per_unit"]
                total += most if axis is None else math.ceil(most * segment.shape[axis] / medium["unit_shape"][axis])
        return total


def _as_json(reply: Reply) -> dict[str, Any]:
    return {name: value for name, value in vars(reply).items() if name != "said"}
