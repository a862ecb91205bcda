"""Experts during calibration. One that few tokens choose is also given those of others, so that none goes without."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from etkit.graph import ops
from etkit.graph.evaluate import Call
from etkit.graph.ir import Node

_FEWEST_ROWS = 1024


def _always(node: Node, calls: Sequence[Call]) -> None:
    for call in calls:
        call.values[node] = torch.tensor([True])


def _take_more(node: Node, calls: Sequence[Call]) -> None:
    source, choices, expert = node.args
    own = [ops.take(call.values[source], call.values[choices], expert) for call in calls]
    lacking, total = max(0, _FEWEST_ROWS - sum(map(len, own))), sum(len(call.values[source]) for call in calls)
    for call, rows in zip(calls, own, strict=True):
        others = call.values[source][(call.values[choices] != expert).all(1)]
        count = min(len(others), -(-lacking * len(call.values[source]) // total))
        spread = others[torch.arange(count) * len(others) // max(count, 1)]
        call.give_rows(node, torch.cat([rows, spread]))


def _mix_own(node: Node, calls: Sequence[Call]) -> None:
    choices, _, results = node.args
    for call in calls:
        counts = call.values[choices].flatten().bincount(minlength=len(results))
        for result, count in zip(results, counts, strict=True):
            call.values[result] = call.values[result][:count]
        call.compute(node)


RULES: dict[Any, Callable[[Node, Sequence[Call]], None]] = {
    ops.is_chosen: _always,
    ops.take: _take_more,
    ops.mix: _mix_own,
}
