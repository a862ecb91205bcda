"""Results to stdout and remarks to stderr, as plain text."""

import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from etkit.spec.fidelity import Closeness, Fidelity

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, file: TextIO | None = None) -> None:
    """A model's text must not steer the terminal, so control characters are spelt out there."""
    file = file or sys.stdout
    if file.isatty():
        text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    file.write(text.encode(file.encoding or "utf-8", "backslashreplace").decode(file.encoding or "utf-8"))
    file.flush()


def say(text: str = "") -> None:
    write(text + "\n")


def note(text: str) -> None:
    write(text + "\n", sys.stderr)


def say_json(value: Any) -> None:
    say(json_text(value))


def json_text(value: Any, indent: int | None = 2) -> str:
    return json.dumps(_finite(value), indent=indent)


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say_table(rows: Sequence[Sequence[Any]], indent: str = "") -> None:
    widths = [max(map(len, map(str, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        say(indent + "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def describe_fidelity(figures: "Fidelity") -> str:
    encoder = "" if figures.get("encoder_error") is None else f", encoder error {figures['encoder_error']:.2g}"
    return (
        f"{figures['tokens_agreed']} of {figures['tokens']} greedy tokens agree, "
        f"top-1 {figures['top1']:.1%}, KL {figures['kl']:.2g}, "
        f"largest logit error {figures['max_logit_error']:.2g} standard deviations{encoder}"
    )


def describe_closeness(figures: "Closeness") -> str:
    return (
        f"relative error {figures['mean_error']:.2g}, and at most {figures['max_error']:.2g}, "
        f"over {figures['texts']} texts; least cosine {figures['min_cosine']:.4f}"
    )


def describe_memory(parts: Mapping[str, int]) -> str:
    from etkit.templating import megabytes

    return (
        f"{megabytes(sum(parts.values()))} ({', '.join(f'{part} {megabytes(size)}' for part, size in parts.items())})"
    )
