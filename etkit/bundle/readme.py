"""A bundle's README: the manifest's facts in words, with code for apps."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from etkit.spec.embedding import NOT_POOLED
from etkit.spec.manifest import README, Manifest
from etkit.spec.speech import TRANSLATING
from etkit.templating import render


def write_readme(folder: Path, manifest: Manifest) -> None:
    text = render(
        Path(__file__).with_name("readmes") / f"{manifest.task}.md.jinja",
        **dict(manifest) | {"recipe": manifest.choices},
        precision=manifest.precision,
        translating=TRANSLATING,
        not_pooled=NOT_POOLED,
        quoted=_quoted,
        kotlin=lambda text: _quoted(text).replace("$", "\\$"),
    )
    (folder / README).write_text(f"---\n{_card(manifest).to_yaml()}\n---\n\n{text}", encoding="utf-8")


def _card(manifest: Manifest) -> ModelCardData:
    """The metadata of a model card. The Hub refuses a base model that it doesn't have."""
    source, task = manifest.source, str(manifest.task)
    bases = {source.model: source.revision, source.base: source.base_revision}
    base = next((name for name, revision in bases.items() if revision), None)
    if manifest.media:
        task = f"{manifest.media[0].modality}-text-to-text"
    licences: Any = source.licence.split(", ") if source.licence and ", " in source.licence else source.licence
    return ModelCardData(
        base_model=base,
        base_model_relation="quantized" if base == source.model and manifest.precision.startswith("int") else None,
        license=licences,
        license_name=source.licence_name,
        license_link=source.licence_link,
        library_name="executorch" if manifest.device else "pytorch",
        pipeline_tag=task,
        tags=["etkit"],
    )


def _quoted(text: str) -> str:
    """One line that is a string literal in JSON, Kotlin and Swift."""
    return json.dumps(text, ensure_ascii=False)
