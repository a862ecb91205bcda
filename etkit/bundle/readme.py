"""A bundle's README: the manifest's facts in words, with code for apps."""

import json
import textwrap
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from etkit.shipped import shipped_folder
from etkit.spec.embedding import NOT_POOLED
from etkit.spec.manifest import README, Manifest
from etkit.spec.speech import TRANSLATING
from etkit.templating import render

_EXAMPLES = {
    "android": "src/test/kotlin/example/FirstReply.kt",
    "ios": "Tests/EtkitTests/Example.swift",
    "react-native": "example.ts",
}


def write_readme(folder: Path, manifest: Manifest) -> None:
    text = render(
        Path(__file__).with_name("readmes") / f"{manifest.task}.md.jinja",
        **dict(manifest) | {"recipe": manifest.choices},
        precision=manifest.precision,
        translating=TRANSLATING,
        not_pooled=NOT_POOLED,
        quoted=_quoted,
        snippet=_snippet,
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


def _snippet(platform: str, kind: str = "") -> str:
    """Marked lines of a platform's example, which its tests compile and run."""
    source = (shipped_folder("runners") / platform / _EXAMPLES[platform]).read_text(encoding="utf-8")
    lines = source.partition(f"// README {kind}".strip() + "\n")[2].partition("// END")[0]
    return textwrap.dedent(lines.rstrip())


def _quoted(text: str) -> str:
    """On one line, as a string literal of JSON."""
    return json.dumps(text, ensure_ascii=False)
