"""`etkit export`: recipe, checkpoint, graphs, quantization, lowering, bundle, check."""

import errno
import importlib.metadata
import math
from pathlib import Path
from typing import Any

import torch

from etkit import families, progress
from etkit import recipe as recipes
from etkit.bundle import assets, device
from etkit.bundle.manifest import Entry, Manifest, Source
from etkit.bundle.readme import write_readme
from etkit.bundle.staging import staged
from etkit.checkpoint.model import Checkpoint, from_loaded, open_checkpoint
from etkit.checkpoint.source import require_space
from etkit.errors import CheckError, EtkitError, UsageError, first_line
from etkit.graph.methods import Methods, trace_methods
from etkit.lower import pt2, xnnpack
from etkit.quantize.plan import Plan, matrix_size
from etkit.quantize.preparation import Quantization
from etkit.quiet import no_hub_bars, quiet
from etkit.recipe import Recipe
from etkit.runtime.prompts import Prompter
from etkit.verification.cases import standard_cases
from etkit.verification.verdict import check as check_bundle

_LIBRARIES = ["etkit", "executorch", "torch", "transformers"]
_MORE_DISK = "Free some space, or choose another disk with -o."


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
    are recipe keys, such as `quantize`, `context` and `backend`, and override the recipe's.
    """
    is_named = model is None or isinstance(model, str | Path)
    chosen = recipes.resolve(recipe, model=model if is_named else "in memory", **options)
    if chosen.model is None:
        raise UsageError(
            "There is no model to export.", "Pass --recipe NAME (see `etkit recipes`) or --model ORG/NAME."
        )
    name = (
        Path(recipe).name.removesuffix(".toml")
        if recipe
        else Path(chosen.model).resolve().name
        if is_named
        else type(model).__name__
    )
    target = Path(output or f"{name.lower()}-{'pt2' if chosen.backend == 'pt2' else 'pte'}").expanduser()

    def open_model(dtype: torch.dtype) -> Checkpoint:
        if is_named:
            return open_checkpoint(str(chosen.model), chosen.revision, dtype, trust_remote_code)
        return from_loaded(model, processor, dtype)

    try:
        with quiet(), no_hub_bars(), staged(target, force) as (folder, scratch):
            checkpoint = open_model(getattr(torch, chosen.dtype))
            manifest = _build(checkpoint, chosen, folder, scratch)
            if check:
                _check(folder, manifest, (checkpoint if chosen.dtype == "float32" else open_model(torch.float32)).model)
            write_readme(folder, manifest)
            manifest.files["README.md"] = Entry.of(folder / "README.md")
            manifest.write(folder)
    except OSError as error:
        if error.errno is None:  # transformers reports bad files so
            raise EtkitError(
                f"Can't read {chosen.model}: {first_line(error)}.", "Download or save it again."
            ) from error
        remedy = (
            _MORE_DISK if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Choose another folder with -o."
        )
        raise EtkitError(f"Can't write {target}: {error.strerror or error}.", remedy) from error
    return target


def _build(checkpoint: Checkpoint, recipe: Recipe, folder: Path, scratch: Path) -> Manifest:
    model = checkpoint.model
    require_space(folder, _disk_needed(model, recipe), _MORE_DISK)
    family = families.find(model.config.model_type)(model, checkpoint.processor, recipe)
    with progress.stage("Tracing"):
        methods = trace_methods(family, len(checkpoint.tokenizer))
    if recipe.split and not methods.encoder:
        raise UsageError("--split gives each encoder a file of its own, and this model has none.", "Leave it out.")
    prompter = Prompter(checkpoint.processor, methods.media, methods.limits.context)
    quantization = Quantization(family, methods, prompter, scratch)
    plan = quantization.plan
    manifest = _describe(checkpoint, recipe, methods, plan, assets.save_assets(folder, model, checkpoint.processor))
    quantization.calibrate()
    if recipe.backend == "pt2":
        with progress.stage("Writing"):
            pt2.write(folder, methods.decoder | methods.encoder, manifest.methods, recipe.stateless)
    else:
        _write_pte(folder, manifest, methods, plan, checkpoint.tokenizer)
        manifest.device = device.describe(folder, manifest, prompter, methods)
    manifest.files = {
        path.relative_to(folder).as_posix(): Entry.of(path) for path in sorted(folder.rglob("*")) if path.is_file()
    }
    manifest.write(folder)
    return manifest


def _disk_needed(model: Any, recipe: Recipe) -> int:
    """A .pte's data is collected on disk before the file is put together, and calibrated weights wait there too."""
    weights = sum(weight.numel() for weight in model.parameters())
    each = model.dtype.itemsize if recipe.backend == "pt2" else {"none": 2 * 4, "int8": 2, "int4": 2}[recipe.quantize]
    return weights * each + 50_000_000


def _describe(checkpoint: Checkpoint, recipe: Recipe, methods: Methods, plan: Plan, processor_class: str) -> Manifest:
    config, suffix = checkpoint.model.config, "pt2" if recipe.backend == "pt2" else "pte"
    apart = (
        {*methods.encoder, "token_embedding"}
        if recipe.backend == "pt2"
        else {*methods.encoder}
        if recipe.split
        else set()
    )
    resolved = {"model": checkpoint.name, "revision": checkpoint.revision, "context": methods.limits.context}
    return Manifest(
        source=Source(
            model=checkpoint.name,
            revision=checkpoint.revision,
            model_type=config.model_type,
            licence=checkpoint.licence,
        ),
        recipe=recipe.model_dump(mode="json")
        | resolved
        | {"calibration": recipe.calibration and Path(recipe.calibration).name},
        versions={name: importlib.metadata.version(name) for name in _LIBRARIES},
        backend=recipe.backend,
        methods={name: f"{name if name in apart else 'model'}.{suffix}" for name in methods.decoder | methods.encoder},
        preprocessor="preprocessor.pte" if methods.preprocessor and recipe.backend == "xnnpack" else None,
        processor_class=processor_class,
        vocab_size=config.get_text_config().vocab_size,
        stop_tokens=assets.stop_tokens(checkpoint.model, checkpoint.tokenizer),
        limits=methods.limits,
        media=methods.media,
        weights=plan.bytes_by_scheme() if recipe.backend == "xnnpack" else {},
        refitted=plan.refitted,
    )


def _write_pte(folder: Path, manifest: Manifest, methods: Methods, plan: Plan, tokenizer: Any) -> None:
    graphs = methods.decoder | methods.encoder
    with progress.stage(
        "Writing", math.fsum(matrix_size(node) for graph in graphs.values() for node in graph.nodes)
    ) as advance:
        for file in dict.fromkeys(manifest.methods.values()):
            constants = device.constant_methods(manifest, tokenizer) if file == "model.pte" else {}
            own = {name: graph for name, graph in graphs.items() if manifest.methods[name] == file}
            xnnpack.write(folder / file, own, constants, plan, advance)
        if methods.preprocessor and manifest.preprocessor:
            xnnpack.write(folder / manifest.preprocessor, {"forward": methods.preprocessor}, {}, plan, advance)


def _check(folder: Path, manifest: Manifest, reference: Any) -> None:
    try:
        verdict = check_bundle(folder, reference, lambda model: standard_cases(model.prompter, manifest, short=True))
        failures = verdict.failures()
    except RuntimeError as error:
        failures = [f"it doesn't run ({first_line(error)})"]
    if failures:
        remedies = {
            "int4": "Try --quantize int8, or --calibration with text like yours.",
            "int8": "Try --quantize none: if that passes, keep the sensitive layers in float with a recipe's rules.",
            "float16": "Try --dtype bfloat16 or float32: float16 overflows in some models.",
            "bfloat16": "Try --dtype float32.",
        }
        remedy = remedies.get(manifest.recipe["quantize"]) or remedies.get(manifest.recipe["dtype"])
        raise CheckError(
            f"The export is not faithful, so no bundle was written: {failures[0]}.",
            remedy or "This architecture needs a family of its own: see docs/adding-a-model.md.",
        )
    manifest.fidelity = verdict.summary()
