"""`etkit export`: recipe, checkpoint, graphs, quantization, lowering, bundle, check."""

import errno
import importlib.metadata
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from etkit import families, progress
from etkit import recipe as recipes
from etkit.bundle import assets, device
from etkit.bundle.manifest import README, Entry, Manifest, Source
from etkit.bundle.pieces import NO_PIECES, stops
from etkit.bundle.readme import write_readme
from etkit.bundle.staging import staged
from etkit.checkpoint.diagnosis import checkpoint_blamed_first, refuse_unusable_prompts
from etkit.checkpoint.model import Checkpoint, from_loaded, open_checkpoint
from etkit.checkpoint.parts import Parts, find_parts, unwrapped
from etkit.checkpoint.source import require_space
from etkit.errors import EtkitError, UsageError, require_type
from etkit.graph.methods import Methods, trace_methods
from etkit.lower import pt2, xnnpack
from etkit.lower.xnnpack.probe import Written
from etkit.quantize.matrices import matrix_size
from etkit.quantize.plan import Plan
from etkit.quantize.preparation import Quantization
from etkit.quiet import no_hub_bars, quiet
from etkit.recipe import Recipe
from etkit.runtime.prompts import Prompter
from etkit.verification.faults import Build, check_export
from etkit.verification.reference import load_reference, reference_of_loaded

_LIBRARIES = ["etkit", "executorch", "torch", "transformers"]
_MORE_DISK = "Free some space, or choose another disk with -o."
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class _Original:
    """What the user gave: folders, or a model in memory."""

    source: Parts | Any
    processor: Any

    def to_trace(self, dtype: torch.dtype) -> Checkpoint:
        opener = open_checkpoint if isinstance(self.source, Parts) else from_loaded
        return opener(self.source, self.processor, dtype)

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
    loaded = None if isinstance(model, str | os.PathLike | None) else unwrapped(model)
    chosen = recipes.resolve(recipe, model=model if loaded is None else type(loaded).__name__, **options)
    if chosen.model is None:
        raise UsageError(
            "There is no model to export.", "Pass --recipe NAME (see `etkit recipes`) or --model ORG/NAME."
        )
    target = Path(output or _default_output(recipe if model is None else None, chosen)).expanduser()
    try:
        with quiet(), no_hub_bars(), torch.random.fork_rng([]), staged(target, force) as (folder, scratch):
            original = _Original(_source(chosen, loaded, trust_remote_code), processor)
            build = _build(original.to_trace(getattr(torch, chosen.dtype)), chosen, folder, scratch)
            manifest = build.manifest
            if check:
                if chosen.dtype != "float32":
                    build.float_graphs = _trace(original.to_trace(torch.float32), chosen)[1].graphs
                manifest.fidelity = check_export(folder, build, original.to_compare(manifest.vocab_size), scratch)
            write_readme(folder, manifest)
            manifest.files[README] = Entry.of(folder / README)
            manifest.write(folder)
    except OSError as error:
        raise _explained(error, target) from error
    return target


def _default_output(recipe: str | Path | None, chosen: Recipe) -> str:
    name = Path(recipe).name.lower().removesuffix(".toml") if recipe else Path(str(chosen.model)).resolve().name
    return f"{name.lower()}-{'pt2' if chosen.backend == 'pt2' else 'pte'}"


def _source(recipe: Recipe, loaded: Any, trust_remote_code: bool) -> Parts | Any:
    if loaded is not None:
        for key in ("revision", "base"):
            recipe.set_aside(key, "the model is loaded already")
        return loaded
    parts = find_parts(str(recipe.model), recipe.revision, recipe.base, None, trust_remote_code)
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


def _trace(checkpoint: Checkpoint, recipe: Recipe) -> tuple[families.Family, Methods]:
    family = families.find(checkpoint.model.config.model_type)(checkpoint.model, checkpoint.processor, recipe)
    for key in {"image_size", "clip_seconds"} - family.recipe_keys:
        recipe.set_aside(key, "this model has no encoder whose input it could set")
    if not family.modality:
        recipe.set_aside("split", "it gives each encoder a file of its own, and this model has none")
    with progress.stage("Tracing"), checkpoint_blamed_first(checkpoint):
        return family, trace_methods(family, len(checkpoint.tokenizer))


def _build(checkpoint: Checkpoint, recipe: Recipe, folder: Path, scratch: Path) -> Build:
    require_space(folder, _disk_needed(checkpoint.model, recipe), _MORE_DISK)
    family, methods = _trace(checkpoint, recipe)
    prompter = Prompter(checkpoint.processor, methods.media, methods.limits.context)
    refuse_unusable_prompts(checkpoint, prompter)
    quantization = Quantization(family, methods, prompter, scratch)
    quantization.calibrate()
    plan, written = quantization.plan, []
    processor_class = assets.save_assets(folder, checkpoint.model, checkpoint.processor)
    manifest = _describe(checkpoint, recipe, methods, plan, processor_class, prompter)
    if recipe.backend == "pt2":
        with progress.stage("Writing"):
            pt2.write(folder, methods.graphs, manifest.methods, recipe.stateless)
    else:
        written = _write_pte(folder, manifest, methods, plan, checkpoint.tokenizer)
        manifest.device = device.describe(folder, manifest, prompter, methods)
        if "first" not in manifest.device.prompt["turns"]:
            progress.notice(NO_PIECES)
    manifest.files = {
        path.relative_to(folder).as_posix(): Entry.of(path) for path in sorted(folder.rglob("*")) if path.is_file()
    }
    manifest.write(folder)
    return Build(manifest, methods.graphs, methods.graphs, plan, written)


def _disk_needed(model: Any, recipe: Recipe) -> int:
    """A .pte's data is collected on disk before the file is put together, and calibrated weights wait there too."""
    weights = sum(weight.numel() for weight in model.parameters())
    each = model.dtype.itemsize if recipe.backend == "pt2" else {"none": 2 * 4, "int8": 2, "int4": 2}[recipe.quantize]
    return weights * each + 50_000_000


def _describe(
    checkpoint: Checkpoint, recipe: Recipe, methods: Methods, plan: Plan, processor_class: str, prompter: Prompter
) -> Manifest:
    config, base, is_pt2 = checkpoint.model.config, checkpoint.base, recipe.backend == "pt2"
    apart = {*methods.encoder} if recipe.split or is_pt2 else set()
    if is_pt2:
        apart.add("token_embedding")
    stop_tokens, stop_texts = stops(checkpoint.model.generation_config, prompter)
    without_paths = {
        "model": checkpoint.name,
        "revision": checkpoint.revision,
        "base": base and base.name,
        "calibration": recipe.calibration and Path(recipe.calibration).name,
    }
    return Manifest(
        source=Source(
            model=checkpoint.name,
            revision=checkpoint.revision,
            model_type=config.model_type,
            licence=checkpoint.licence,
            base=base.name if base else None,
            base_revision=base.revision if base else None,
        ),
        recipe=recipe.model_dump(mode="json") | without_paths | {"context": methods.limits.context},
        versions={name: importlib.metadata.version(name) for name in _LIBRARIES},
        backend=recipe.backend,
        methods={name: f"{name if name in apart else 'model'}.{'pt2' if is_pt2 else 'pte'}" for name in methods.graphs},
        preprocessor="preprocessor.pte" if methods.preprocessor and not is_pt2 else None,
        processor_class=processor_class,
        vocab_size=config.get_text_config().vocab_size,
        stop_tokens=stop_tokens,
        stop_texts=stop_texts,
        limits=methods.limits,
        media=methods.media,
        weights={} if is_pt2 else plan.bytes_by_scheme(),
        refitted=plan.refitted,
    )


def _write_pte(folder: Path, manifest: Manifest, methods: Methods, plan: Plan, tokenizer: Any) -> list[Written]:
    graphs, written = methods.graphs, []
    weights = math.fsum(matrix_size(node) for graph in graphs.values() for node in graph.nodes)
    with progress.stage("Writing", weights) as advance:
        for file in dict.fromkeys(manifest.methods.values()):
            constants = device.constant_methods(manifest, tokenizer) if file == "model.pte" else {}
            own = {name: graph for name, graph in graphs.items() if manifest.methods[name] == file}
            written.append(xnnpack.write(folder / file, own, constants, plan, advance))
        if methods.preprocessor and manifest.preprocessor:
            xnnpack.write(folder / manifest.preprocessor, {"forward": methods.preprocessor}, {}, plan, advance)
    return written
