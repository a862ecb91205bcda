"""`etkit export`: recipe, checkpoint, graphs, quantization, backend, bundle, check."""

import errno
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from etkit import backends, jobs
from etkit.backends.base import Backend
from etkit.bundle import contents, device
from etkit.bundle.readme import write_readme
from etkit.bundle.staging import staged
from etkit.capture import families
from etkit.checkpoint.model import Checkpoint, from_loaded, open_checkpoint, without_path
from etkit.checkpoint.parts import KnownLoading, Parts, find_parts, is_loaded_embedder, unwrapped
from etkit.checkpoint.source import require_space
from etkit.errors import EtkitError, UsageError, require_type
from etkit.quantize.preparation import Quantization
from etkit.quiet import no_hub_bars, quiet
from etkit.spec import recipe as recipes
from etkit.spec.recipe import Recipe
from etkit.verification.faults import Build, check_export
from etkit.verification.reference import load_reference, reference_of_loaded

_DISK_FOR_SMALL_FILES = 50_000_000
_MORE_DISK = "Free some space, or choose another disk with -o."
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class _Original:
    """What the user gave: folders, or a model in memory."""

    source: Parts | Any
    processor: Any
    known: KnownLoading

    def to_trace(self, dtype: torch.dtype) -> Checkpoint:
        if isinstance(self.source, Parts):
            if self.source.sentences and self.processor is not None:
                raise UsageError("`processor` has no effect: an embedder has its own tokenizer.", "Leave it out.")
            return open_checkpoint(self.source, self.processor, dtype)
        return from_loaded(self.source, self.known, self.processor, dtype)

    def to_compare(self, vocab_size: int) -> Any:
        if isinstance(self.source, Parts):
            return load_reference(self.source, vocab_size)
        return reference_of_loaded(self.source)


def export(
    recipe: str | Path | None = None,
    model: Any = None,
    output: str | Path | None = None,
    *,
    processor: Any = None,
    check: bool = True,
    force: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> Path:
    """Export a model, and return the folder of its bundle.

    `model` is a hub name, a folder, or a loaded model with its `processor`; it replaces the recipe's. `options`
    are recipe keys, such as `quantize`, `context` and `base`, and override the recipe's.
    """
    require_type("recipe", recipe, str | os.PathLike | None, "a recipe's name or file, and a model as `model=`")
    require_type("output", output, str | os.PathLike | None, "a folder's path")
    for name, flag in {"check": check, "force": force, "trust_remote_code": trust_remote_code}.items():
        require_type(name, flag, int | None, "True or False")
    loaded = None if isinstance(model, str | os.PathLike | None) else model
    if loaded is not None and not is_loaded_embedder(loaded):
        loaded = unwrapped(loaded)
    chosen = recipes.resolve(recipe, model=model if loaded is None else type(loaded).__name__, **options)
    if chosen.model is None:
        raise UsageError(
            "There is no model to export.", "Pass --recipe NAME (see `etkit recipes`) or --model ORG/NAME."
        )
    backend = backends.chosen_by(chosen)
    target = Path(output or _default_output(recipe if model is None else None, backend)).expanduser()
    try:
        with quiet(), no_hub_bars(), torch.random.fork_rng([]), staged(target, force) as (folder, scratch):
            known = functools.partial(families.known_loading, encoders=chosen.encoders)
            original = _Original(_source(chosen, loaded, known, trust_remote_code, scratch), processor, known)
            build = _build(original.to_trace(getattr(torch, chosen.dtype)), backend, folder, scratch)
            manifest = build.manifest
            if check:
                if chosen.dtype != "float32":
                    build.float_graphs = jobs.traced(original.to_trace(torch.float32), chosen, False).methods.graphs
                manifest.fidelity = check_export(folder, build, original.to_compare(manifest.vocab_size), scratch)
            write_readme(folder, manifest)
            contents.seal(folder, manifest)
    except OSError as error:
        raise _explained(error, target) from error
    return target


def _default_output(recipe: str | Path | None, backend: Backend) -> str:
    named_after = Path(recipe) if recipe else Path(str(backend.recipe.model)).resolve()
    return f"{named_after.name.lower().removesuffix('.toml')}-{backend.suffix}"


def _source(recipe: Recipe, loaded: Any, known: KnownLoading, trust_remote_code: bool, scratch: Path) -> Parts | Any:
    if loaded is not None:
        for key in ("revision", "base"):
            recipe.set_aside(key, "the model is loaded already")
        if not is_loaded_embedder(loaded):
            return loaded
        saved = scratch / (Path(without_path(loaded.transformers_model.name_or_path)).name or "embedder")
        loaded.save(str(saved), create_model_card=False)  # its files say what its modules do
        return find_parts(str(saved), known, trust_remote_code=trust_remote_code)
    parts = find_parts(
        str(recipe.model),
        known,
        revision=recipe.revision,
        base=recipe.base,
        trust_remote_code=trust_remote_code,
    )
    if not parts.adapter:
        recipe.set_aside("base", f"{parts.named.name} is not an adapter")
    return parts


def _explained(error: OSError, target: Path) -> EtkitError:
    """Only a failure at the output is blamed on it."""
    reason, place = error.strerror or str(error), target.resolve()
    if error.errno in _FULL_DISK:
        return EtkitError(f"Can't write {target}: {reason}.", _MORE_DISK)
    if not isinstance(error.filename, str | os.PathLike):
        return EtkitError(f"The export failed: {reason}.", "Run it again with --debug to see where.")
    file = Path(error.filename).absolute()
    if file in (place, *place.parents) or f".{place.name}.etkit-partial" in file.parts or place in file.parents:
        return EtkitError(f"Can't write {target}: {reason}.", "Choose another folder with -o.")
    return EtkitError(f"Can't open {error.filename}: {reason}.", "Check that file and its permissions.")


def _build(checkpoint: Checkpoint, backend: Backend, folder: Path, scratch: Path) -> Build:
    weights = sum(weight.numel() for weight in checkpoint.model.parameters())
    require_space(folder, weights * backend.disk_per_weight() + _DISK_FOR_SMALL_FILES, _MORE_DISK)
    job = jobs.traced(checkpoint, backend.recipe, backend.is_for_apps)
    methods = job.methods
    quantization = Quantization(backend.recipe, methods, job.examples(), scratch)
    quantization.calibrate()
    manifest = contents.begin(folder, checkpoint, job.family, methods, quantization.plan, job.stops(), backend)
    written = backend.write(folder, methods, quantization.plan, manifest, checkpoint.tokenizer)
    if backend.is_for_apps:
        manifest.device = device.describe(folder, manifest, methods, *job.for_apps(folder))
    contents.seal(folder, manifest)
    return Build(manifest, methods.graphs, written)
