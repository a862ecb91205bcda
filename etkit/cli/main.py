"""The `etkit` program: its commands, and how errors end it."""

import atexit
import gc
import os
import sys
import warnings
from typing import Annotated

import typer

from etkit.cli import chat, embed, examine, export, run, transcribe
from etkit.errors import EtkitError, first_line
from etkit.quiet import DEBUG_VARIABLE, is_debugging, quiet

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    export.export,
    export.recipes,
    run.generate,
    chat.chat,
    transcribe.transcribe,
    embed.embed,
    examine.verify,
    examine.bench,
    examine.inspect,
):
    app.command(cls=run.InOrder if command is run.generate else None)(command)


@app.callback()
def options(
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks and libraries' logs.")] = False,
) -> None:
    """Export Hugging Face models to ExecuTorch, and run and check the result."""


def main() -> None:
    if "--debug" in sys.argv:  # it is taken before or after the command
        sys.argv.remove("--debug")
        os.environ[DEBUG_VARIABLE] = "1"
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch: page faults cost more than the sums
    gc.set_threshold(200_000)  # importing torch and transformers makes millions of objects, and no garbage
    atexit.register(gc.freeze)  # and to collect those on the way out would take seconds
    try:
        with quiet(), warnings.catch_warnings(action=None if is_debugging() else "ignore"):
            app(prog_name="etkit")
    except Exception as error:
        if is_debugging():
            raise
        from etkit.cli.output import note

        if isinstance(error, EtkitError):
            note(f"Error: {error}")
        elif isinstance(error, OSError):
            where = f": {error.filename}" if error.filename else ""
            note(f"Error: {error.strerror or error}{where}.\nCheck the path and the disk.")
        else:
            note(f"Error: {type(error).__name__}: {first_line(error)}.\nRun again with --debug for the traceback.")
        sys.exit(getattr(error, "exit_status", 1))
