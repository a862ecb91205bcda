"""`etkit embed`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from etkit.cli.files import Force, new_file
from etkit.cli.output import write
from etkit.cli.run import Bundle, checked_manifest, load_bundle
from etkit.errors import UsageError
from etkit.text import read_lines

if TYPE_CHECKING:
    import numpy as np

_WORTH_PROGRESS, _BETWEEN_LINES = 256, 5  # texts; seconds


def embed(
    bundle: Bundle,
    texts: Annotated[list[str] | None, Argument(help="The texts to embed.")] = None,
    file: Annotated[Path | None, Option(help="A file with one text on each line.")] = None,
    prompt_name: Annotated[str | None, Option(help="One of the model's prompts, such as query.")] = None,
    prompt: Annotated[str | None, Option(help="A prompt of your own, to go before each text.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .json or .npy file. [default: JSON on stdout]")
    ] = None,
    force: Force = False,
) -> None:
    """Embed texts: one row of numbers for each."""
    from etkit import progress

    checked_manifest(bundle, "embed")
    if bool(texts) == bool(file):
        raise UsageError(
            "Texts and --file are both given." if file else "There is no text.", "Give texts, or --file FILE."
        )
    if output and output.suffix.lower() not in (".json", ".npy"):
        raise UsageError(f"The name {output} doesn't tell a format.", "End it in .json or .npy.")
    texts = read_lines(file) if file else texts
    if not texts:
        raise UsageError(f"{file} is empty.", "Write one text on each line.")
    with new_file(output, force, file) if output else contextlib.nullcontext() as target:
        import numpy as np

        blocks, model = [], load_bundle(bundle)
        with (
            progress.shown(len(texts) > _WORTH_PROGRESS),
            progress.stage("Embedding", len(texts), _BETWEEN_LINES) as advance,
        ):
            for block in model.embed_in_blocks(texts, prompt_name, prompt):
                blocks.append(block)
                advance(len(block))
        rows = np.concatenate(blocks)
        if target and output and output.suffix.lower() == ".npy":
            np.save(target, rows)
            return
        for piece in _as_json(rows):
            if target:
                target.write(piece.encode())
            else:
                write(piece)


def _as_json(rows: "np.ndarray") -> Iterator[str]:
    """A line for each row. Nine digits give back a float32 exactly."""
    for number, row in enumerate(rows):
        numbers = ", ".join(format(value, ".9g") for value in row.tolist())
        yield f"{',' if number else '['}\n[{numbers}]"
    yield "\n]\n"
