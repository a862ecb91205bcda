"""Progress on stderr: bars in a terminal, plain lines in a pipe, nothing unless switched on."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

Advance = Callable[[float], None]

_SECONDS_BETWEEN_LINES = 60
_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    """Show the progress of the work done inside."""
    token = _console.set(Console(stderr=True, markup=False, highlight=False) if enabled else None)
    try:
        yield
    finally:
        _console.reset(token)


def notice(text: str) -> None:
    """Tell the user something that doesn't stop the job: beside the progress, or else as a warning."""
    if console := _console.get():
        console.print(text, soft_wrap=True)
    else:
        warnings.warn(text, stacklevel=1)


@contextmanager
def stage(title: str, total: float | None = None, every: float = _SECONDS_BETWEEN_LINES) -> Iterator[Advance]:
    """One stage of a job. Yields the function that reports how much more of `total` is done.

    A pipe gets a line `every` so many seconds.
    """
    console = _console.get()
    if console is None:
        yield lambda amount: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    started = reported = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total)

        def advance(amount: float) -> None:
            nonlocal reported
            bar.advance(task, amount)
            now, done = time.monotonic(), bar.tasks[0].percentage
            if not console.is_terminal and 0 < done < 100 and now - reported > every:
                reported = now
                console.print(f"{title}: {done:.0f}%, about {(now - started) * (100 - done) / done:.0f} s left")

        yield advance
    console.print(f"{title}: {time.monotonic() - started:.1f} s")
