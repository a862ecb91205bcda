"""Put together what a bundle says about itself."""

import importlib.metadata
import shutil
from pathlib import Path

from pydantic import JsonValue

from etkit.backends.base import Backend
from etkit.bundle import assets
from etkit.bundle.stops import Stops
from etkit.capture.families import Family
from etkit.capture.methods import Methods
from etkit.checkpoint.model import Checkpoint
from etkit.quantize.plan import Plan
from etkit.spec.files import Entry
from etkit.spec.manifest import FILE_NAME, Manifest, Source

_LIBRARIES = ["etkit", "executorch", "torch", "transformers"]


def begin(
    folder: Path, checkpoint: Checkpoint, family: Family, methods: Methods, plan: Plan, stops: Stops,
    backend: Backend,
) -> Manifest:  # fmt: skip
    """Save the processor and the configs, and return the manifest as far as it is known before the programs."""
    recipe, config, base = family.recipe, checkpoint.model.config, checkpoint.base
    stop_tokens, stop_texts = stops
    card = checkpoint.licence.card
    for name, file in checkpoint.licence.files.items():
        shutil.copyfile(file, folder / name)
    files = backend.file_names(methods)
    resolved: dict[str, JsonValue] = {
        "model": checkpoint.name,  # no path of this machine is recorded
        "revision": checkpoint.revision,
        "base": base.name if base else None,
        "calibration": recipe.calibration and Path(recipe.calibration).name,
        "context": methods.limits.context,
    }
    return Manifest(
        task=family.task,
        source=Source(
            model=checkpoint.name,
            revision=checkpoint.revision,
            model_type=config.model_type,
            licence=card.get("license"),
            licence_name=card.get("license_name"),
            licence_link=card.get("license_link"),
            base=base.name if base else None,
            base_revision=base.revision if base else None,
        ),
        recipe=recipe.model_dump(mode="json") | resolved,
        versions={name: importlib.metadata.version(name) for name in _LIBRARIES},
        backend=recipe.backend,
        methods=files.methods,
        processor_class=assets.save_assets(folder, checkpoint.model, checkpoint.processor),
        vocab_size=config.get_text_config().vocab_size,
        stop_tokens=stop_tokens,
        stop_texts=stop_texts,
        limits=methods.limits,
        drafting=methods.drafting,
        media=[
            medium.model_copy(update={"preprocessor": files.preprocessors.get(medium.modality)})
            for medium in methods.media
        ],
        speech=methods.speech and methods.speech.model_copy(update={"preprocessor": files.preprocessors.get("audio")}),
        embedding=methods.embedding,
        weights=backend.bytes_by_scheme(plan),
        refitted=plan.refitted,
    )


def seal(folder: Path, manifest: Manifest) -> None:
    """Add the files that are new in `folder` to the manifest, and write it."""
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name = path.relative_to(folder).as_posix()
        if name != FILE_NAME and name not in manifest.files:
            manifest.files[name] = Entry.of(path)
    manifest.write(folder)
