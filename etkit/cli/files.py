"""A command's result in a file of the user's choice."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

from typer import Option

from etkit.errors import UsageError

Force = Annotated[bool, Option("--force", help="Replace the output file if it exists.")]


@contextlib.contextmanager
def new_file(path: Path, force: bool, source: Path | None) -> Iterator[IO[bytes]]:
    """It appears whole or not at all. A place that can't be written is refused before the work."""
    path = path.expanduser().resolve()
    if source and path.exists() and source.expanduser().exists() and path.samefile(source.expanduser()):
        raise UsageError(f"{path} is the file that is being read.", "Choose another name with -o.")
    if path.is_dir() or (path.exists() and not (force and path.is_file())):
        remedy = "Pass --force to replace it, or choose another name." if path.is_file() else "Name a file."
        raise UsageError(f"{path} exists.", remedy)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent)
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}.", "Choose another place with -o.") from error
    with scratch:
        with Path(scratch.name, "new").open("wb") as file:
            yield file
        if path.exists():
            os.chmod(file.name, path.stat().st_mode)
        os.replace(file.name, path)
