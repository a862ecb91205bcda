"""The commands that make bundles."""

import signal
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from etkit.cli.output import describe_closeness, describe_fidelity, describe_memory, note, say, say_table
from etkit.shipped import shipped_folder

TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the checkpoint's own Python code.")]
Base = Annotated[str | None, Option(help="For an adapter: the float model that it adapts, as ORG/NAME or a folder.")]


def _recipe_names(incomplete: str) -> list[str]:
    return [path.stem for path in sorted(shipped_folder("models").glob("*.toml")) if path.stem.startswith(incomplete)]


def export(
    recipe: Annotated[
        str | None, Option(help="A name from `etkit recipes`, or a .toml file.", autocompletion=_recipe_names)
    ] = None,
    model: Annotated[str | None, Option(help="A checkpoint: ORG/NAME or a folder. It replaces the recipe's.")] = None,
    base: Base = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The bundle's folder. [default: NAME-pte]")] = None,
    quantize: Annotated[Literal["none", "int8", "int4"] | None, Option(help="[default: the recipe's, or int8]")] = None,
    context: Annotated[int | None, Option(help="Positions in the cache; an embedder's longest text.")] = None,
    backend: Annotated[
        Literal["xnnpack", "pt2"] | None, Option(help="Loading a pt2 bundle can run pickled code.")
    ] = None,
    encoders: Annotated[
        Literal["all", "vision", "audio", "none"] | None, Option(help="Which of the model's encoders. [default: all]")
    ] = None,
    split: Annotated[bool, Option("--split", help="Write each encoder to a .pte of its own.")] = False,
    no_draft: Annotated[bool, Option("--no-draft", help="Don't guess repeated text inside the file.")] = False,
    calibration: Annotated[str | None, Option(help="For int4: your text or JSONL file, or 'none'.")] = None,
    dtype: Annotated[Literal["float32", "float16", "bfloat16"] | None, Option(help="For pt2.")] = None,
    stateless: Annotated[bool, Option("--stateless", help="For pt2: make the cache inputs and outputs.")] = False,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the hub.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    no_check: Annotated[bool, Option("--no-check", help="Skip the comparison with transformers.")] = False,
    force: Annotated[bool, Option("--force", help="Replace a bundle that is in the way.")] = False,
) -> None:
    """Export a model to a bundle, and check it against transformers."""
    from etkit import progress
    from etkit.spec.recipe import resolve

    options = {"quantize": quantize, "context": context, "backend": backend, "calibration": calibration, "dtype": dtype}
    options |= {"revision": revision, "base": base, "split": split or None, "stateless": stateless or None}
    options |= {"encoders": encoders, "draft": False if no_draft else None}
    resolve(recipe, model=model, **options)  # a wrong call is answered before the slow imports

    from etkit import exporter
    from etkit.spec.manifest import read_manifest
    from etkit.templating import megabytes

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the export clears up after itself
    with progress.shown():
        folder = exporter.export(
            recipe, model, output, check=not no_check, force=force, trust_remote_code=trust_remote_code, **options
        )
    manifest = read_manifest(folder)
    size = sum(entry.size for entry in manifest.files.values())
    say(f"Wrote {folder}: {megabytes(size)}, context {manifest.limits.context}")
    figures: Any = manifest.fidelity
    library, describe = (
        ("sentence-transformers", describe_closeness) if manifest.embedding else ("transformers", describe_fidelity)
    )
    say(f"Against {library}: {describe(figures) if figures else 'not checked'}")
    if manifest.refitted:
        layer, reason = next(iter(manifest.refitted.items()))
        say(
            f"{len(manifest.refitted)} layers got the nearest scheme that fits; etkit.json lists them. "
            f"{layer} is {reason}."
        )
    if manifest.drafting.left_out:
        say(f"Drafting is {manifest.drafting.described()}.")
    if manifest.device:
        say(f"Memory on a device: about {describe_memory(manifest.device.memory)}")
        if manifest.device.tokenizer.file is None:
            note(manifest.device.tokenizer.notes[0])


def recipes() -> None:
    """List the recipes that come with etkit."""
    from etkit.spec.recipe import read, shipped

    known = {name: read(name) for name in shipped()}
    say_table([(name, recipe.model, recipe.quantize, recipe.description) for name, recipe in known.items()])
