"""A user's file of samples, with one JSON object a line: for calibration, or as cases to verify."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from etkit.errors import UsageError, require_type
from etkit.inputs.messages import Inputs, Message, content_sources
from etkit.inputs.prompts import Prompter
from etkit.text import open_text

FORM = 'Write one JSON object a line: {"text": ...}, or {"messages": [{"role": ..., "content": ...}]}.'

Sample = TypeVar("Sample")


def records_in(path: Path, read: Callable[[Any, Path], Sample], form: str) -> Iterator[Sample]:
    """What `read` makes of each line's JSON and the file's folder. `form` says how to write a line."""
    return (sample for _, sample in numbered_records(path, read, form))


def numbered_records(path: Path, read: Callable[[Any, Path], Sample], form: str) -> Iterator[tuple[int, Sample]]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, read(json.loads(line), path.parent)
            except UsageError as error:
                raise UsageError(f"{path}, line {number}: {error}") from error
            except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
                raise UsageError(f"{path}, line {number}, is not a sample.", form) from error


def record_inputs(record: Any, folder: Path, prompter: Prompter, clock: str = "") -> Inputs:
    """Up to the start of a reply, unless the record ends with one."""
    if "messages" not in record:
        return prompter.raw(record["text"])
    messages, thinking = [_message(turn, folder, prompter) for turn in record["messages"]], record.get("thinking")
    require_type("thinking", thinking, bool | None, "true or false")
    is_open = messages[-1].role != "assistant"
    return prompter.chat(messages, reply=is_open, tools=record.get("tools"), thinking=thinking, clock=clock)


def _message(turn: Any, folder: Path, prompter: Prompter) -> Message:
    message = prompter.message(content_sources(turn.get("content") or "", folder), role=turn["role"])
    message.extra = {key: value for key, value in turn.items() if key not in ("role", "content")}
    return message
