"""Open users' text files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from etkit.errors import UsageError

_LONGEST_JSON = 1_000_000


@contextlib.contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """UTF-8, with or without a byte-order mark, and with any line ending."""
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            if b"\0" in file.buffer.peek(1):  # type: ignore[attr-defined]
                raise UnicodeError("as UTF-16 without its mark")
            yield file
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.", "Check the path.") from error


def read_text(path: str | Path, limit: int = -1) -> str:
    """A file's text, or its first `limit` characters."""
    with open_text(path) as file:
        return file.read(limit)


def read_json(path: str | Path) -> Any:
    text = read_text(path, _LONGEST_JSON + 1)
    if len(text) > _LONGEST_JSON:
        raise UsageError(f"{path} has over {_LONGEST_JSON:,} characters.", "Shorten it.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.", "Mend it.") from error
    if not isinstance(value, dict | list):
        raise UsageError(f"{path} holds neither a JSON object nor a list.", "Check the path.")
    return value


def read_lines(path: str | Path) -> list[str]:
    """Every line, so that their numbers hold; but not the blank ones that editors leave at the end."""
    with open_text(path) as file:
        lines = [line.removesuffix("\n") for line in file]
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def blocks(file: TextIO, size: int) -> Iterator[str]:
    """About `size` characters at a time, up to the end of a line where that is near."""
    while block := file.read(size) + file.readline(size):
        yield block
