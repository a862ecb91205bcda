"""A bundle's README: the manifest's facts in words, with code for apps."""

import json
from pathlib import Path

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
    (folder / README).write_text(text, encoding="utf-8")


def _quoted(text: str) -> str:
    """One line that is a string literal in JSON, Kotlin and Swift."""
    return json.dumps(text, ensure_ascii=False)
